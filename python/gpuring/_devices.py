"""The open devices, their settings, and the streams that they have adopted."""

import ctypes
import os
import re
import threading
import unicodedata

from . import _lib
from ._errors import InvalidError
from ._lib import check, integer, nanoseconds, text

# Past this many adoptions on a device, the idle ones are closed.
_KEPT = 256
_MAX_STREAMS = 4096
_INT32_MAX = 2**31 - 1


class Adoption:
    """A raw handle as the library serves it, lent to one wait at a time.

    The library takes a stream's marks to finish in order. But its owner may destroy a stream that still has work, and
    the driver may give the same handle to a new one. So two waits never share an adoption, and each is decided by its
    own event alone.
    """

    __slots__ = ("handle", "idle", "settled")

    def __init__(self, handle: int, idle: "list[Adoption]") -> None:
        self.handle = handle
        self.idle = idle
        self.settled = True

    def give_back(self, settled: bool) -> None:
        """Takes no lock, since finalizers call it. `settled` says that the last mark was seen done."""
        self.settled = settled
        self.idle.append(self)


class Device:
    def __init__(self, ordinal: int, simulated: bool) -> None:
        self.lib = _lib.load()
        options = _lib.Options.from_buffer_copy(_options)  # _options keeps the strings alive
        options.ordinal = ordinal
        if simulated:
            options.driver = b"sim"
        handle = ctypes.c_uint64()
        check(self.lib.gpuring_open(options, handle))
        self.handle = handle.value
        self._points: dict[str, int] = {}
        self._idle: dict[int, list[Adoption]] = {}
        self._adoptions: dict[Adoption, int] = {}  # lent or idle, with their raw handles
        self._tidy_at = _KEPT
        self._worded = "flag" in _word((options.plan or b"").decode())

    def point(self, name: str) -> int:
        point = self._points.get(name)
        if point is None:
            out = ctypes.c_uint64()
            check(self.lib.gpuring_get_point(self.handle, text(name, "point"), None, out))
            point = self._points[name] = out.value
        return point

    def borrow(self, raw: int) -> Adoption:
        try:
            return self._idle[raw].pop()
        except LookupError:
            pass
        with _lock:
            if len(self._adoptions) >= self._tidy_at:
                self._tidy()
            out = ctypes.c_uint64()
            check(self.lib.gpuring_adopt(self.handle, integer(raw, "the stream's handle", 2**64 - 1), out))
            adoption = Adoption(out.value, self._idle.setdefault(raw, []))
            self._adoptions[adoption] = raw
            return adoption

    def _tidy(self) -> None:
        """Closes idle adoptions, as far as that leaves their handles alone: the streams may be long gone.

        Closing records an event on the stream if a mark is unfinished, or if the stream has a flag word.
        """
        if self._worded:
            return
        for adoption in list(self._adoptions):
            try:
                adoption.idle.remove(adoption)
            except ValueError:  # it is lent
                continue
            if adoption.settled:
                del self._adoptions[adoption]
                self.lib.gpuring_stream_close(adoption.handle)
            else:
                adoption.idle.append(adoption)
        self._idle = {raw: adoption.idle for adoption, raw in self._adoptions.items()}
        self._tidy_at = min(len(self._adoptions) + _KEPT, _MAX_STREAMS - _KEPT)


_lock = threading.RLock()  # a signal handler may call us while its thread holds it
_options = _lib.Options(ctypes.sizeof(_lib.Options))
_open: dict[tuple[int, bool], Device] = {}


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()  # its holder is not in this process


os.register_at_fork(after_in_child=_after_fork)


def _word(typed: str) -> str:
    """Drops what people type round and between the parts of a name."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", typed).casefold())


def get(ordinal: int, simulated: bool = False) -> Device:
    """Returns a device, which it opens on first use."""
    key = (ordinal, simulated)
    device = _open.get(key)
    if device is None:
        with _lock:
            device = _open.get(key)
            if device is None:
                device = _open[key] = Device(integer(ordinal, "the device's number", _INT32_MAX), simulated)
    return device


def parse(device: object) -> tuple[int | None, bool]:
    """Returns the number, if there is one, of a device as people name it, and whether it is simulated."""
    if device is None:
        return None, False
    if hasattr(device, "__index__"):
        return device.__index__(), False
    if isinstance(number := getattr(device, "id", None), int):  # cupy.cuda.Device
        return number, False
    name = unicodedata.normalize("NFKC", str(device)).strip().strip("\"'").casefold()
    found = re.fullmatch(r"(?:(cuda|hip|sim)\s*(?::\s*(?=\d)|$))?(\d{1,9})?", name)  # as torch.device prints
    if not found or not name:
        raise InvalidError(f'{device!r} is no device: use a number, or a name such as "cuda:1" or "sim:0"')
    return (int(found[2]) if found[2] else None), found[1] == "sim"


def configure(
    *,
    driver: str = "auto",
    plan: str = "auto",
    backend: str = "io-uring",
    strict: bool = False,
    quiet: bool = False,
    seats: int = 0,
    engine_streams: int = 0,
    stall_after: float = 10.0,
    stall_limit: float | None = None,
) -> None:
    """Sets how devices are opened. It does not load the library, so bad text fails at the first use.

    It raises InvalidError while a device is open: call it first, or after `close`.
    """
    global _options
    if _word(driver) == "sim":  # it would call a real stream's work done at once
        raise InvalidError("the simulated device serves no real stream: use gpuring.sim.Stream")
    options = _lib.Options(
        size=ctypes.sizeof(_lib.Options),
        flags=(_lib.STRICT if strict else 0) | (_lib.QUIET if quiet else 0),
        driver=text(driver, "driver"),
        backend=text(backend, "backend"),
        plan=text(plan, "plan"),
        seats=integer(seats, "seats", _INT32_MAX, -1),
        engine_streams=integer(engine_streams, "engine_streams", _INT32_MAX),
        stall_after_ns=nanoseconds(stall_after, "stall_after"),
        stall_limit_ns=nanoseconds(stall_limit or 0, "stall_limit"),
    )
    with _lock:
        if _open:
            raise InvalidError("a device is open already: call configure() first, or after close()")
        _options = options


def close() -> None:
    """Closes every device, and ends their waits with ClosedError. The next use opens a device afresh.

    It does not wait for the GPU, and exit needs no call of it. If a driver call does not return, it raises
    WaitTimeoutError.
    """
    with _lock:
        devices = list(_open.values())
        _open.clear()
    for code in [device.lib.gpuring_close(device.handle) for device in devices]:
        check(code)
