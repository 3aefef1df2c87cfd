"""The streams and events that a device has adopted, and when each may be let go."""

import ctypes
import threading

from . import _lib
from ._errors import ForeignStreamError
from ._lib import Mark, check, integer

# Past this many adoptions on a device, the idle ones are closed.
_KEPT = 256
_MAX_STREAMS = 4096

# Seconds that a caller waits for adoptions to close. The driver may hold that up for as long as a kernel runs.
_CLOSE_PATIENCE = 0.01

# What is adopted: a stream's raw handle, or one of these kinds with a number.
Key = int | tuple[str, int]
EVENT = "event"  # with its raw handle
THREAD = "thread"  # the per-thread default stream, with the thread's id
ALL_STREAMS = ("all", 0)

PER_THREAD_HANDLE = 2


class Adoption:
    """A raw handle as the library serves it, lent to one wait at a time.

    The library takes a stream's marks to finish in order. But its owner may destroy a stream that still has work, and
    the driver may give the same handle to a new one. So two waits never share an adoption, and each is decided by its
    own event alone.
    """

    __slots__ = ("deferred", "handle", "held", "idle", "is_event", "pool", "settled", "used")

    def __init__(self, pool: "Pool", handle: int, idle: "list[Adoption]", is_event: bool) -> None:
        self.pool, self.handle, self.idle, self.is_event = pool, handle, idle, is_event
        self.used = False  # by an earlier wait
        self.settled = True  # its last mark was seen done
        self.deferred: Mark | None = None  # whose record may still be inside the driver
        self.held: object = None  # what must live until then

    def give_back(self, done: bool, mark: Mark, source: object) -> None:
        """Ends a wait for `source`, whose mark may be empty. It takes no lock, since finalizers call it."""
        self.used = True
        if done and self.deferred is None:
            self.settled = True
        elif done:
            assert self.deferred is not None
            ended = ctypes.c_int()
            self.pool.lib.gpuring_poll(self.deferred, ended)
            if ended:
                self.settled, self.deferred, self.held = True, None, None
        elif self.is_event:  # only its close keeps the library from querying it again
            self.pool.close(self)
            return
        elif mark.stream:
            self.settled = False
            if mark.is_deferred():
                self.deferred, self.held = mark, source
        self.idle.append(self)


class Pool:
    """The adoptions of one device."""

    def __init__(self, lib: ctypes.CDLL, device: int, worded: bool) -> None:
        self.lib, self._device, self._worded = lib, device, worded
        self._idle: dict[Key, list[Adoption]] = {}
        self._all: dict[Adoption, Key] = {}  # lent or idle
        self._tidy_at = _KEPT
        self._tidying = threading.Lock()

    def borrow(self, key: Key) -> Adoption:
        try:
            return self._idle[key].pop()
        except LookupError:
            return self._adopt(key)

    def accepts(self, raw: int) -> bool:
        """Whether a stream is of this device."""
        try:
            adoption = self.borrow(raw)
        except ForeignStreamError:
            return False
        adoption.idle.append(adoption)
        return True

    def _adopt(self, key: Key) -> Adoption:
        if len(self._all) >= self._tidy_at and self._tidying.acquire(blocking=False):
            try:
                self._tidy()
            finally:
                self._tidying.release()
        out = ctypes.c_uint64()
        kind, number = key if isinstance(key, tuple) else (None, key)
        if key == ALL_STREAMS:
            check(self.lib.gpuring_adopt_all(self._device, out))
        elif kind == EVENT:
            check(self.lib.gpuring_adopt_event(self._device, integer(number, "the event's handle", 2**64 - 1), out))
        else:
            raw = PER_THREAD_HANDLE if kind == THREAD else integer(number, "the stream's handle", 2**64 - 1)
            check(self.lib.gpuring_adopt(self._device, raw, out))
        adoption = Adoption(self, out.value, self._idle.setdefault(key, []), kind == EVENT)
        self._all[adoption] = key
        return adoption

    def mark(
        self, key: Key, source: object, expect: int, call: _lib.Function, mark: Mark, *arguments: int
    ) -> tuple[Adoption, int]:
        """Makes a call that marks, and returns its code with the adoption, which the caller must give back.

        A handle may mean another stream than when it was adopted: a default stream's does under another context.
        The library then refuses, and the next adoption is tried, down to a new one.
        """
        passed: list[Adoption] = []
        try:
            while True:
                adoption = self.borrow(key)
                try:
                    if expect:
                        _lib.quick("expect")(adoption.handle, expect)  # if it fails, so does the next call
                    code = call(adoption.handle, *arguments, mark)
                except BaseException:  # from a signal handler
                    adoption.give_back(False, mark, source)
                    raise
                if code != _lib.FOREIGN_STREAM or not adoption.used:
                    return adoption, code
                passed.append(adoption)
        finally:
            for other in passed:
                other.idle.append(other)

    def _tidy(self) -> None:
        """Closes idle adoptions, as far as that leaves their handles alone: the streams may be long gone.

        Closing records an event on the stream if a mark is unfinished, or if the stream has a flag word.
        """
        unwanted = []
        for adoption in list(self._all):
            try:
                adoption.idle.remove(adoption)
            except ValueError:  # it is lent
                continue
            if adoption.is_event or (adoption.settled and not self._worded):
                del self._all[adoption]
                unwanted.append(adoption)
            else:
                adoption.idle.append(adoption)
        if unwanted:
            self._close_elsewhere(unwanted)
        self._idle = {key: adoption.idle for adoption, key in self._all.copy().items()}
        self._tidy_at = min(len(self._all) + _KEPT, _MAX_STREAMS - _KEPT)

    def close(self, adoption: Adoption) -> None:
        del self._all[adoption]
        self.lib.gpuring_stream_close(adoption.handle)

    def _close_elsewhere(self, adoptions: list[Adoption]) -> None:
        def run() -> None:
            for adoption in adoptions:
                self.lib.gpuring_stream_close(adoption.handle)

        closer = threading.Thread(target=run, name="gpuring-close", daemon=True)
        try:
            closer.start()
        except RuntimeError:  # the interpreter is shutting down, or has no thread to give
            run()
        else:
            closer.join(_CLOSE_PATIENCE)
