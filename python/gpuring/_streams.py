"""Finds the device and the raw handle of other libraries' streams and events, without importing those libraries."""

import ctypes
import sys
import threading
from typing import Any

from . import _devices, sim
from ._adoptions import ALL_STREAMS, EVENT, PER_THREAD_HANDLE, THREAD, Key
from ._devices import Device
from ._errors import ForeignStreamError, InvalidError


class _WholeDevice:
    """The default of `stream`. None is not, so that a stream which was never set stays an error."""

    def __repr__(self) -> str:
        return "<the whole device>"


WHOLE_DEVICE = _WholeDevice()


def _torch_vendor() -> str | None:
    """PyTorch calls both vendors' devices "cuda"."""
    version = getattr(sys.modules.get("torch"), "version", None)
    return "hip" if getattr(version, "hip", None) else "cuda" if getattr(version, "cuda", None) else None


def _cupy_runtime() -> Any:
    return getattr(getattr(sys.modules.get("cupy"), "cuda", None), "runtime", None)


def _cupy_vendor() -> str | None:
    is_hip = getattr(_cupy_runtime(), "is_hip", None)
    return None if is_hip is None else "hip" if is_hip else "cuda"


def _torch_in_use() -> Any:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda is not None and cuda.is_initialized() else None


def named(device: object, vendor: str | None = None) -> Device:
    """Returns the device that an argument names. None is the calling thread's, which a default stream belongs to."""
    if device is None and "torch" not in sys.modules and "cupy" not in sys.modules:
        return _devices.get(_devices.current(vendor), vendor)
    ordinal, kind = _devices.parse(device)
    if kind == "sim":
        return _devices.get(ordinal or 0, kind)
    torch, cupy = _torch_in_use(), _cupy_runtime()
    vendor = vendor or (_torch_vendor() if torch is not None else _cupy_vendor())
    if ordinal is None and torch is not None:
        ordinal = int(torch.current_device())
    elif ordinal is None:
        ordinal = _devices.current(vendor) if cupy is None else int(cupy.getDevice())
    return _devices.get(ordinal, vendor)


def _owner(source: object, device: object, ordinal: object, vendor: str | None) -> Device:
    """Returns the device of something that may know its own, and holds the argument `device` to that."""
    if not isinstance(ordinal, int) or ordinal < 0:
        return named(device, vendor)
    owner = _devices.get(ordinal, vendor)
    if device is not None and named(device, vendor) is not owner:
        raise ForeignStreamError(f"{source!r} is not on the device {device!r}")
    return owner


def _stream(raw: int) -> Key:
    """Python's own ids of threads are soon used again, and each dead thread's adoption would be tried in turn."""
    return (THREAD, threading.get_native_id()) if raw == PER_THREAD_HANDLE else raw


def _bare_stream(raw: int, device: object) -> tuple[Device, Key]:
    """With nothing to go by but the driver, a created stream is of the thread's device, or else of device 0."""
    owner = named(device)
    if owner.ordinal and device is None and raw > PER_THREAD_HANDLE and not (_torch_in_use() or _cupy_runtime()):
        return owner if owner.adoptions.accepts(raw) else named(0), raw
    return owner, _stream(raw)


def _event(raw: int) -> Key | None:
    """PyTorch makes its event at the first record, and until then gives 0."""
    return (EVENT, raw) if raw else None


def _address(handle: Any) -> int:
    """Reads a handle as ctypes or NVIDIA's bindings wrap it."""
    return (handle.value or 0) if isinstance(handle, ctypes.c_void_p) else int(handle or 0)


def _torch_ordinal(source: Any) -> object:
    ordinal = getattr(source, "device_index", None)
    return getattr(getattr(source, "device", None), "index", None) if ordinal is None else ordinal


def locate(source: Any, device: object) -> tuple[Device, Key | None]:
    """Returns where to wait, and for what. None is an event that has nothing to wait for."""
    raw = getattr(source, "cuda_stream", None)
    if raw is not None:  # PyTorch, on ROCm too
        return _owner(source, device, _torch_ordinal(source), _torch_vendor()), _stream(raw)
    raw = getattr(source, "cuda_event", None)
    if raw is not None:
        return _owner(source, device, _torch_ordinal(source), _torch_vendor()), _event(raw)
    if isinstance(source, int) and not isinstance(source, bool):
        return _bare_stream(source, device)
    if isinstance(source, sim.Stream):
        if device is not None and named(device) is not source._device:
            raise ForeignStreamError(f"{source!r} is not on the device {device!r}")
        return source._device, source.handle
    if hasattr(source, "__cuda_stream__") and not _knows_its_device(source):
        return _bare_stream(_by_protocol(source), device)
    if hasattr(source, "ptr") and not hasattr(source, "mem"):  # CuPy, but not its pointers to memory
        return _locate_cupy(source, device)
    if source is WHOLE_DEVICE:
        return named(device), ALL_STREAMS
    if any(hasattr(source, name) for name in ("native_handle", "stream_id", "event_id")):
        return _locate_accelerator(source, device)
    return _locate_other(source, device)


def _knows_its_device(stream: object) -> bool:
    return (hasattr(stream, "ptr") and hasattr(stream, "device_id")) or hasattr(stream, "device_type")


def _by_protocol(source: Any) -> int:
    protocol = source.__cuda_stream__
    version, raw = protocol() if callable(protocol) else protocol  # at first it was an attribute
    if version != 0:
        raise InvalidError(f"{source!r} has version {version} of __cuda_stream__, and only 0 is known")
    return int(raw)


def _is_event(source: object) -> bool:
    return hasattr(source, "elapsed_time") or any("event" in kind.__name__.lower() for kind in type(source).__mro__)


def _refusal(source: object) -> TypeError:
    return TypeError(f"expected a GPU library's stream or event, or a stream's raw handle, not {type(source).__name__}")


def _locate_cupy(source: Any, device: object) -> tuple[Device, Key | None]:
    is_stream = hasattr(source, "device_id")
    if not is_stream and not _is_event(source) and not hasattr(source, "done"):
        raise _refusal(source)
    ordinal = source.device_id if is_stream else -1  # as for the default streams
    if ordinal < 0 and device is None and (runtime := _cupy_runtime()) is not None:
        ordinal = int(runtime.getDevice())
    return _owner(source, device, ordinal, _cupy_vendor()), _stream(source.ptr) if is_stream else _event(source.ptr)


def _locate_accelerator(source: Any, device: object) -> tuple[Device, Key | None]:
    """torch.Stream and torch.Event, which torch.accelerator gives for any vendor's device."""
    if getattr(getattr(source, "device", None), "type", "cuda") != "cuda":
        raise InvalidError(f"{source!r} is on the device {source.device}, which is no CUDA or HIP one")
    owner = _owner(source, device, _torch_ordinal(source), _torch_vendor())
    if hasattr(source, "event_id"):
        return owner, _event(source.event_id)
    if hasattr(source, "native_handle"):
        return owner, _stream(source.native_handle)
    same = {name: getattr(source, name) for name in ("stream_id", "device_index", "device_type")}  # an older PyTorch
    return owner, _stream(sys.modules["torch"].cuda.Stream(**same).cuda_stream)


def _locate_other(source: Any, device: object) -> tuple[Device, Key | None]:
    """Numba's and PyCUDA's objects, cuda.core's events, and the handles of ctypes and NVIDIA's bindings."""
    if isinstance(source, ctypes.c_void_p):
        return _bare_stream(_address(source), device)
    handle = source if hasattr(source, "getPtr") else getattr(source, "handle", None)
    if handle is not None and _is_event(source):
        return named(device, "cuda"), _event(_address(handle))
    if handle is not None and "stream" in type(source).__name__.lower():
        return named(device, "cuda"), _stream(_address(handle))
    raise _refusal(source)
