"""A simulated GPU, for tests on a machine with none. Its devices are named "sim:0", "sim:1" and so on."""

import ctypes

from . import _devices
from ._lib import check, nanoseconds

__all__ = ["Stream", "fault"]


class Stream:
    """A stream that `gpuring.synchronize` takes. It lasts until `gpuring.close`, and then raises ClosedError."""

    def __init__(self, device: int = 0) -> None:
        self._device = owner = _devices.get(device, "sim")
        stream, native = ctypes.c_uint64(), ctypes.c_void_p()
        check(owner.lib.gpuring_stream_new(owner.handle, stream))
        check(owner.lib.gpuring_stream_native(stream, native))
        self._stream = stream.value
        self.handle: int = native.value or 0

    def work(self, seconds: float) -> None:
        """Queues work that lasts so long, and uses no CPU."""
        check(self._device.lib.gpuring_sim_work(self._stream, nanoseconds(seconds, "the work's length")))


def fault(device: int = 0) -> None:
    """Acts as a kernel's illegal address does: the device's waits end with DeviceLostError."""
    owner = _devices.get(device, "sim")
    check(owner.lib.gpuring_sim_fault(owner.handle))
