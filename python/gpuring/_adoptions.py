"""The streams and events that a device has adopted, and when each may be let go."""

import contextlib
import ctypes
import threading
import time

from . import _lib
from ._errors import ForeignStreamError
from ._lib import Mark, check, integer

# Past this many adoptions on a device, the idle ones are closed.
_KEPT = 256
_MAX_STREAMS = 4096

# What is adopted: a stream's raw handle, or one of these kinds with a number.
Key = int | tuple[str, int]
EVENT = "event"  # with its raw handle
THREAD = "thread"  # the per-thread default stream, with the thread's id
ALL_STREAMS = ("all", 0)

PER_THREAD_HANDLE = 2

_BARE = (int, ctypes.c_void_p)  # handles that keep nothing alive


class Adoption:
    """A raw handle as the library serves it, lent to one wait at a time.

    The library takes a stream's marks to finish in order. But its owner may destroy a stream that still has work, and
    the driver may give the same handle to a new one. So two waits never share an adoption, and each is decided by its
    own event alone.
    """

    __slots__ = ("handle", "held", "idle", "kept", "pool", "used")

    def __init__(self, pool: "Pool", handle: int, idle: "list[Adoption]") -> None:
        self.pool, self.handle, self.idle = pool, handle, idle
        self.used = False  # by an earlier wait
        self.kept = False  # its last wait was given an object, which can be kept alive
        self.held: object = None  # that object, while a driver call that outlasted the wait uses it

    def give_back(self, done: bool, source: object) -> None:
        """Ends a wait for `source`. It takes no lock, since finalizers call it."""
        self.used = True
        if not done and self.kept and self.held is not source and self._in_use():
            self.held = source
            with contextlib.suppress(RuntimeError):  # the interpreter is shutting down
                threading.Thread(target=self._hold, args=(source,), name="gpuring-hold", daemon=True).start()
        if done or self.held is not None or not self.pool.close_spare(self):
            self.idle.append(self)

    def abandon(self, mark: Mark, source: object) -> None:
        """give_back for a mark that may never have been awaited, so that the library still wants its stream."""
        if mark.stream:
            self.pool.lib.gpuring_wait(mark, 0)
        self.give_back(False, source)

    def _in_use(self) -> bool:
        in_use = ctypes.c_int()
        self.pool.lib.gpuring_stream_keep(self.handle, self.kept, in_use)
        return bool(in_use)

    def _hold(self, source: object) -> None:
        while True:
            time.sleep(0.01)
            self.held = None  # first, so that a wait which ends meanwhile holds its own
            if not self._in_use():
                return
            self.held = source


class Pool:
    """The adoptions of one device."""

    def __init__(self, lib: ctypes.CDLL, device: int) -> None:
        self.lib, self._device = lib, device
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
        adoption = Adoption(self, out.value, self._idle.setdefault(key, []))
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
                    if adoption.kept == isinstance(source, _BARE):
                        adoption.kept = not adoption.kept
                        self.lib.gpuring_stream_keep(adoption.handle, adoption.kept, None)
                    if expect:
                        _lib.quick("expect")(adoption.handle, expect)  # if it fails, so does the next call
                    code = call(adoption.handle, *arguments, mark)
                except BaseException:  # from a signal handler
                    adoption.abandon(mark, source)
                    raise
                if code != _lib.FOREIGN_STREAM or not adoption.used:
                    return adoption, code
                passed.append(adoption)
        finally:
            for other in passed:
                other.idle.append(other)

    def _tidy(self) -> None:
        """Closes idle adoptions, which makes no call on their handles: the streams may be long gone."""
        for adoption in list(self._all):
            if adoption.held is None:
                with contextlib.suppress(ValueError):  # it is lent
                    adoption.idle.remove(adoption)
                    self._close(adoption)
        self._idle = {key: adoption.idle for adoption, key in self._all.copy().items()}
        self._tidy_at = min(len(self._all) + _KEPT, _MAX_STREAMS - _KEPT)

    def close_spare(self, adoption: Adoption) -> bool:
        """Closes a lent adoption if its handle has another, or the device many. So a burst of waits leaves none."""
        if spare := bool(adoption.idle) or len(self._all) > _KEPT:
            self._close(adoption)
        return spare

    def _close(self, adoption: Adoption) -> None:
        del self._all[adoption]
        self.lib.gpuring_stream_close(adoption.handle)
