"""The open devices and their settings."""

import ctypes
import os
import re
import threading
import unicodedata

from . import _lib
from ._adoptions import Pool
from ._errors import ForeignStreamError, InvalidError
from ._lib import check, integer, nanoseconds, text

_INT32_MAX = 2**31 - 1


class Device:
    def __init__(self, ordinal: int, driver: str) -> None:
        self.lib = _lib.load()
        options = _lib.Options.from_buffer_copy(_options)  # _options keeps the strings alive
        options.ordinal, options.driver = ordinal, text(driver, "driver")
        handle = ctypes.c_uint64()
        check(self.lib.gpuring_open(options, handle))
        self.handle, self.ordinal = handle.value, ordinal
        self.adoptions = Pool(self.lib, self.handle)
        self._points: dict[str, int] = {}

    def info(self) -> _lib.Info:
        info = _lib.Info(ctypes.sizeof(_lib.Info))
        check(self.lib.gpuring_get_info(self.handle, info))
        return info

    def point(self, name: str) -> int:
        point = self._points.get(name)
        if point is None:
            out = ctypes.c_uint64()
            check(self.lib.gpuring_get_point(self.handle, text(name, "point"), None, out))
            point = self._points[name] = out.value
        return point


_lock = threading.RLock()  # a signal handler may call us while its thread holds it
_options = _lib.Options(ctypes.sizeof(_lib.Options))
_driver = "auto"  # as configured; once a device has been opened by that name, the vendor that was found
_configured = _driver
_open: dict[tuple[int, str | None], Device] = {}  # by its vendor, and by None too if that is the default one


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()  # its holder is not in this process


os.register_at_fork(after_in_child=_after_fork)


def _word(typed: str) -> str:
    """Drops what people type round and between the parts of a name."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", typed).casefold())


def get(ordinal: int, vendor: str | None = None) -> Device:
    """Returns a device, which it opens on first use. The vendor is "cuda", "hip", "sim", or None if it is not known."""
    device = _open.get((ordinal, vendor))
    if device is None:
        with _lock:
            device = _open.get((ordinal, vendor)) or _find(integer(ordinal, "the device's number", _INT32_MAX), vendor)
            _open[ordinal, vendor] = device
    return device


def _find(ordinal: int, vendor: str | None) -> Device:
    """Needs the lock."""
    global _driver
    chosen = _word(_configured)
    if vendor in ("cuda", "hip") and chosen not in ("", "auto", vendor):
        if chosen in ("cuda", "hip"):
            raise ForeignStreamError(f"the program works with {vendor}, but configure() chose the driver {chosen}")
        vendor = None  # for the library to refuse the name
    if vendor is not None:
        return Device(ordinal, vendor)
    if (device := _open.get((ordinal, _word(_driver)))) is not None:
        return device
    device = Device(ordinal, _driver)
    _driver = device.info().driver.decode()
    first = _open.setdefault((ordinal, _driver), device)
    if first is not device:  # it was open already, under its vendor's name
        check(device.lib.gpuring_close(device.handle))
    return first


def current(vendor: str | None) -> int:
    """Returns the number of the calling thread's device, as the driver has it."""
    ordinal = ctypes.c_int32()
    check(_lib.quick("current_device")(text(vendor or _driver, "driver"), ordinal))
    return ordinal.value


def parse(device: object) -> tuple[int | None, str | None]:
    """Returns the number and the kind, as far as they are given, of a device as people name it."""
    if device is None:
        return None, None
    if hasattr(device, "__index__"):
        return device.__index__(), None
    if isinstance(number := getattr(device, "id", None), int):  # cupy.cuda.Device
        return number, None
    name = unicodedata.normalize("NFKC", str(device)).strip().strip("\"'").casefold()
    found = re.fullmatch(r"(?:(cuda|hip|sim)\s*(?::\s*(?=\d)|$))?(\d{1,9})?", name)  # as torch.device prints
    if not found or not name:
        raise InvalidError(f'{device!r} is no device: use a number, or a name such as "cuda:1" or "sim:0"')
    return (int(found[2]) if found[2] else None), found[1]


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
    global _options, _configured, _driver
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
        _options, _configured, _driver = options, driver, driver


def close() -> None:
    """Closes every device, and ends their waits with ClosedError. The next use opens a device afresh.

    It does not wait for the GPU, and exit needs no call of it. If a driver call does not return, it raises
    WaitTimeoutError.
    """
    global _driver
    with _lock:
        devices, _driver = set(_open.values()), _configured
        _open.clear()
    for code in [device.lib.gpuring_close(device.handle) for device in devices]:
        check(code)
