"""Finds the device and the raw handle of other libraries' streams, without importing those libraries."""

import ctypes
import sys
from typing import Any

from . import _devices, sim
from ._devices import Device
from ._errors import ForeignStreamError


def _current_ordinal(*libraries: str) -> int:
    """The calling thread's device, which is what a default stream's handle refers to."""
    for name in libraries:
        module = sys.modules.get(name)
        if module is not None and name == "cupy":
            return int(module.cuda.runtime.getDevice())
        if module is not None and module.cuda.is_initialized():
            return int(module.cuda.current_device())
    return 0


def named(device: object) -> Device:
    """Returns the device that an argument names. None is the current one."""
    ordinal, simulated = _devices.parse(device)
    if ordinal is None:
        ordinal = 0 if simulated else _current_ordinal("torch", "cupy")
    return _devices.get(ordinal, simulated)


def locate(stream: Any, device: object) -> tuple[Device, int]:
    raw = getattr(stream, "cuda_stream", None)
    if raw is not None:  # PyTorch, on ROCm too
        owner = _devices.get(stream.device_index)
    elif isinstance(stream, int) and not isinstance(stream, bool):
        return named(device), stream
    elif isinstance(stream, sim.Stream):
        owner, raw = stream._device, stream.handle
    elif hasattr(stream, "ptr") and hasattr(stream, "device_id"):  # CuPy, whose default stream has no device
        raw = stream.ptr
        if stream.device_id < 0:
            return (_devices.get(_current_ordinal("cupy")) if device is None else named(device)), raw
        owner = _devices.get(stream.device_id)
    elif isinstance(stream, ctypes.c_void_p):
        return named(device), stream.value or 0
    elif hasattr(stream, "__cuda_stream__"):
        return named(device), stream.__cuda_stream__()[1]
    else:
        raise TypeError(f"expected a PyTorch or CuPy stream, or a raw handle, not {type(stream).__name__}")
    if device is not None and named(device) is not owner:
        raise ForeignStreamError(f"{stream!r} is not on the device {device!r}")
    return owner, raw
