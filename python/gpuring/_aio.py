"""The awaitable wait: each event loop reads one queue's descriptor, and no thread is started."""

import ctypes
import functools
import itertools
import weakref
from typing import TYPE_CHECKING, Any

from . import _lib
from ._adoptions import Adoption
from ._errors import Code, WaitTimeoutError, error
from ._lib import INT64_MAX, Completion, Mark, check, expected, failure, integer, nanoseconds
from ._streams import WHOLE_DEVICE, locate

if TYPE_CHECKING:  # importing it takes longer than all the rest
    import asyncio

_BATCH = 64

# What a pending wait holds: its adoption, and the stream or event.
_Loan = tuple[Adoption, object]


@functools.cache
def _future_type() -> Any:
    import asyncio

    class Future(asyncio.Future[None]):
        on_cancel: Any

        def cancel(self, msg: object = None) -> bool:
            """Ends the wait now, and not at the loop's next turn: the caller may go on to destroy its stream."""
            self.on_cancel(self)
            return super().cancel(msg)

    return Future


class _Queue:
    """Only its loop and its futures hold a queue, so it goes when the loop has closed."""

    def __init__(self, loop: "asyncio.AbstractEventLoop") -> None:
        self._lib = _lib.load()
        handle, fd = ctypes.c_uint64(), ctypes.c_int()
        check(self._lib.gpuring_queue_new(0, handle, fd))
        self._handle = handle.value
        self._loop = loop
        self._tokens = itertools.count()
        self._waits: dict[int, tuple[asyncio.Future[None], Mark]] = {}
        self._lent: dict[int, _Loan] = {}  # apart from the futures, which lead back to the queue
        self._batch, self._count = (Completion * _BATCH)(), ctypes.c_size_t()
        # Not at exit, when a daemon thread's loop may still be reading the descriptor.
        weakref.finalize(self, _close, self._handle, self._lent).atexit = False  # type: ignore[misc, unused-ignore]
        loop.add_reader(fd.value, self._drain)

    def watch(self, adoption: Adoption, mark: Mark, source: object, timeout: float | None) -> "asyncio.Future[None]":
        token, future = next(self._tokens), _future_type()(loop=self._loop)
        check(self._lib.gpuring_watch(self._handle, mark, token))
        self._waits[token], self._lent[token] = (future, mark), (adoption, source)
        timer = None if timeout is None else self._loop.call_later(timeout, self._expire, token)

        def ended(_: object) -> None:
            if timer is not None:
                timer.cancel()
            if token in self._lent:
                self._lib.gpuring_cancel(self._handle, token)
                self._give_back(token, False)  # before the awaiter resumes, and perhaps destroys its stream

        future.add_done_callback(ended)
        future.on_cancel = ended
        return future  # type: ignore[no-any-return]

    def _expire(self, token: int) -> None:
        """Takes a last look, so that work which is done never times out on a busy loop."""
        if token not in self._waits or self._waits[token][0].done():
            return
        future, mark = self._waits[token]
        ended = ctypes.c_int()
        if self._lib.gpuring_poll(mark, ended) == 0 and not ended:
            future.set_exception(WaitTimeoutError("wait timed out, and the work may still run"))

    def _drain(self) -> None:
        check(self._lib.gpuring_drain(self._handle, self._batch, _BATCH, self._count))
        for completion in self._batch[: self._count.value]:
            token, code = completion.token, completion.code
            future, mark = self._waits.pop(token)
            if code == 0 and not future.done():
                future.set_result(None)
            elif not future.done():
                said = self._lib.gpuring_poll(mark, ctypes.c_int())  # for the message, unless the device is closed
                future.set_exception(failure(said) if said == code else error(code, Code(code).name.lower()))
            self._give_back(token, code == 0)

    def _give_back(self, token: int, done: bool) -> None:
        if token in self._lent:
            adoption, source = self._lent.pop(token)
            adoption.give_back(done, source)


def _close(handle: int, lent: dict[int, _Loan]) -> None:
    _lib.load().gpuring_queue_close(handle)
    for adoption, source in lent.values():
        adoption.give_back(False, source)


# By the loop's id, which the queue keeps from being reused.
_queues: "weakref.WeakValueDictionary[int, _Queue]" = weakref.WeakValueDictionary()


def synchronize_async(
    stream: object = WHOLE_DEVICE,
    *,
    point: str | None = None,
    rows: int = 0,
    expect: float | None = None,
    timeout: float | None = None,
    device: object = None,
) -> "asyncio.Future[None]":
    """`synchronize` for asyncio, with the same arguments and errors. Call it on a running event loop.

    The future covers the work queued before this call, however late it is awaited; while another thread's call holds
    up the driver, it may cover later work too. Cancelling it ends the wait, and the work goes on.
    Past 4,096 waits at once on a device it raises LimitError.
    """
    import asyncio

    loop = asyncio.get_running_loop()
    owner, key = locate(stream, device)
    site = 0 if point is None else owner.point(point)
    rows = integer(rows, "rows", INT64_MAX)
    length = 0 if expect is None else expected(expect)
    if timeout is not None:
        timeout = nanoseconds(timeout, "timeout") / 1e9
    if key is None:
        ended = loop.create_future()
        ended.set_result(None)
        return ended
    queue = _queues.get(id(loop))
    if queue is None:
        queue = _queues[id(loop)] = _Queue(loop)
    mark = Mark()
    adoption, code = owner.adoptions.mark(key, stream, length, owner.lib.gpuring_record_async, mark, site, rows)
    try:
        check(code)
        return queue.watch(adoption, mark, stream, timeout)
    except BaseException:
        adoption.abandon(mark, stream)
        raise
