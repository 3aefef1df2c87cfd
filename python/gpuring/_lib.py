"""gpuring.h in ctypes, and the loading of the library."""

import ctypes
import functools
import os
from collections.abc import Callable
from ctypes import POINTER, Structure, c_char, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p

from ._errors import Code, Error, InvalidError, error

ABI_MAJOR, ABI_MINOR = 1, 2
STRICT, QUIET = 1, 2
FOREVER = -1
INT64_MAX = 2**63 - 1
FOREIGN_STREAM = int(Code.FOREIGN_STREAM)

Function = Callable[..., int]


class Mark(Structure):
    _fields_ = (("stream", c_uint64), ("sequence", c_uint64))


class Completion(Structure):
    _fields_ = (("token", c_uint64), ("code", c_int32), ("reserved", c_uint32))


class Options(Structure):
    _fields_ = (
        *((name, c_uint32) for name in ("size", "flags")),
        *((name, c_char_p) for name in ("driver", "backend", "plan")),
        *((name, c_int32) for name in ("ordinal", "seats", "engine_streams", "max_marks")),
        *((name, c_int64) for name in ("stall_after_ns", "stall_limit_ns")),
    )


class Info(Structure):
    _fields_ = (
        ("size", c_uint32),
        *((name, c_int32) for name in ("ordinal", "hardware_queues", "max_marks")),
        ("driver", c_char * 16),
        ("driver_version", c_char * 32),
        ("backend", c_char * 16),
        ("name", c_char * 128),
        ("id", c_char * 64),
        ("fallback", c_char * 512),
    )


class Histogram(Structure):
    _fields_ = (("counts", c_uint64 * 26), ("sum_ns", c_uint64))


class Stats(Structure):
    _fields_ = (
        *((name, c_uint32) for name in ("size", "lost")),
        *((name, c_uint64) for name in ("streams", "pending_marks", "pending_waits", "oldest_wait_ns")),
        *((name, c_uint64) for name in ("served_by_callers", "served_by_loop", "cancelled", "failed", "stalls")),
        *((name, c_uint64) for name in ("wakeups", "caller_asleep_ns", "loop_asleep_ns", "loop_spinning_ns")),
        *((name, Histogram) for name in ("wait_time", "loop_lag")),
    )


class PointStats(Structure):
    _fields_ = (
        ("size", c_uint32),
        ("name", c_char * 260),
        *((name, c_uint64) for name in ("waits", "cpu_ns", "surprises", "late_wakeups", "busy_loops", "bells")),
        ("lateness_sum_ns", c_uint64),
        *((name, c_uint64 * 20) for name in ("lateness_counts", "lateness_bounds_ns")),
    )


_HANDLE, _OUT = c_uint64, POINTER(c_uint64)
_ARGUMENTS: dict[str, tuple[type, ...]] = {
    "open": (POINTER(Options), _OUT),
    "close": (_HANDLE,),
    "poison": (_HANDLE, c_char_p),
    "health": (_HANDLE,),
    "get_info": (_HANDLE, POINTER(Info)),
    "get_stats": (_HANDLE, POINTER(Stats)),
    "get_point_stats": (_HANDLE, POINTER(PointStats), c_size_t, POINTER(c_size_t)),
    "get_point": (_HANDLE, c_char_p, c_char_p, _OUT),
    "adopt": (_HANDLE, c_void_p, _OUT),
    "adopt_event": (_HANDLE, c_void_p, _OUT),
    "adopt_all": (_HANDLE, _OUT),
    "current_device": (c_char_p, POINTER(c_int32)),
    "stream_new": (_HANDLE, _OUT),
    "stream_native": (_HANDLE, POINTER(c_void_p)),
    "stream_keep": (_HANDLE, c_int, POINTER(c_int)),
    "stream_close": (_HANDLE,),
    "expect": (_HANDLE, c_int64),
    "sync_with": (_HANDLE, _HANDLE, c_int64, c_int64, POINTER(Mark)),
    "sync_slice": (_HANDLE, _HANDLE, c_int64, c_int64, POINTER(Mark)),
    "record_async": (_HANDLE, _HANDLE, c_int64, POINTER(Mark)),
    "wait": (Mark, c_int64),
    "poll": (Mark, POINTER(c_int)),
    "queue_new": (c_uint32, _OUT, POINTER(c_int)),
    "watch": (_HANDLE, Mark, c_uint64),
    "cancel": (_HANDLE, c_uint64),
    "drain": (_HANDLE, POINTER(Completion), c_size_t, POINTER(c_size_t)),
    "queue_close": (_HANDLE,),
    "sim_work": (_HANDLE, c_int64),
    "sim_fault": (_HANDLE,),
}


@functools.cache
def load() -> ctypes.CDLL:
    """Returns the library, whose calls release the GIL. Threads that race here load the same one."""
    path = os.environ.get("GPURING_LIBRARY", "").strip().strip("\"'")
    if not path:
        soname = f"libgpuring.so.{ABI_MAJOR}"
        carried = os.path.join(os.path.dirname(__file__), soname)
        path = carried if os.path.exists(carried) else soname
    try:
        lib = ctypes.CDLL(path)
        major, minor = divmod(lib.gpuring_abi_version(), 1 << 16)
    except (OSError, AttributeError) as cause:
        advice = "install the wheel, or set GPURING_LIBRARY to its path"
        raise error(Code.UNSUPPORTED, f"cannot load libgpuring: {cause} ({advice})") from cause
    if major != ABI_MAJOR or minor < ABI_MINOR:
        raise error(Code.UNSUPPORTED, f"{path} has ABI {major}.{minor}, and this package needs {ABI_MAJOR}.{ABI_MINOR}")
    for name, arguments in _ARGUMENTS.items():
        getattr(lib, f"gpuring_{name}").argtypes = arguments
    lib.gpuring_last_error.restype = c_char_p
    return lib


@functools.cache
def quick(name: str) -> Function:
    """Returns a function that keeps the GIL. Getting that back can take far longer than a call that never blocks."""
    return ctypes.PYFUNCTYPE(c_int, *_ARGUMENTS[name])((f"gpuring_{name}", load()))


def failure(code: int) -> Error:
    """Returns the exception for the call that has just failed on this thread."""
    if code == Code.BAD_HANDLE:  # only close() ends a handle that this package still holds
        return error(Code.CLOSED, "the device is closed")
    return error(code, load().gpuring_last_error().decode())


def check(code: int) -> None:
    if code:
        raise failure(code)


def text(value: str, what: str) -> bytes:
    """Encodes a string that C would otherwise cut short."""
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a str, not {type(value).__name__}")
    if "\0" in value:
        raise InvalidError(f"{what} contains a NUL character")
    return value.encode(errors="backslashreplace")


def integer(value: int, what: str, most: int, least: int = 0) -> int:
    """Checks a number that ctypes would otherwise wrap."""
    if not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an int, not {type(value).__name__}")
    if not least <= value <= most:
        raise InvalidError(f"{what} is {value}, and must be from {least} to {most}")
    return int(value)


def nanoseconds(seconds: float, what: str) -> int:
    if not seconds >= 0:  # NaN too
        raise InvalidError(f"{what} is {seconds}, and must be 0 or more seconds")
    return int(min(seconds * 10**9, INT64_MAX))


def expected(seconds: float) -> int:
    """Checks the argument `expect`, and returns it in nanoseconds."""
    if seconds > 24 * 3600:
        raise InvalidError(f"expect is {seconds}, and must be at most 24 hours")
    return nanoseconds(seconds, "expect")
