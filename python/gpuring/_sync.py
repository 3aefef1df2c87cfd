"""The blocking wait."""

import threading
import time

from ._devices import Device
from ._errors import Code
from ._lib import FOREVER, INT64_MAX, Mark, check, expected, integer, nanoseconds
from ._streams import WHOLE_DEVICE, locate

# Python runs signal handlers only between calls, so its main thread waits in slices of this many nanoseconds.
_SLICE = 50_000_000


def synchronize(
    stream: object = WHOLE_DEVICE,
    *,
    point: str | None = None,
    rows: int = 0,
    expect: float | None = None,
    timeout: float | None = None,
    device: object = None,
) -> None:
    """Waits for the work queued so far, in place of a stream's, an event's or a device's own `synchronize()`.

    stream: a stream or an event of PyTorch, CuPy or Numba, or a stream's raw handle, where 0 is the default stream.
        With none, the wait covers every stream of the device.
    point: names a place in the program whose waits take a similar time. Each stream has its own; events share one.
    rows: the size of the batch. Lengths are learnt by it, and it chooses the plan's band.
    expect: how long the work should take, in seconds. A wrong length costs little.
    timeout: in seconds.
    device: where a raw handle belongs. The default is the calling thread's current device.

    It releases the GIL. It raises DeviceLostError after a fault, and CapturingError on a stream that captures a
    graph. After WaitTimeoutError, ClosedError or KeyboardInterrupt the work may still run.
    """
    owner, key = locate(stream, device)
    site = 0 if point is None else owner.point(point)
    rows = integer(rows, "rows", INT64_MAX)
    length = 0 if expect is None else expected(expect)
    call, first, deadline = owner.lib.gpuring_sync_slice, _SLICE, None
    if timeout is not None:
        limit = nanoseconds(timeout, "timeout")
        if limit < INT64_MAX:
            call, first, deadline = owner.lib.gpuring_sync_with, min(limit, _SLICE), time.monotonic_ns() + limit
    if key is None:
        return
    # All that can be is done before the call, while the GPU still works. What follows it keeps the GPU idle.
    mark = Mark()
    adoption, code = owner.adoptions.mark(key, stream, length, call, mark, site, rows, first)
    try:
        if code:
            code = _go_on(owner, mark, code, deadline)
            check(code)
    finally:
        adoption.give_back(code == 0, stream)


def _go_on(owner: Device, mark: Mark, code: int, deadline: int | None) -> int:
    """Takes up the wait for the same mark, so that work queued meanwhile does not lengthen it."""
    most = _SLICE if threading.current_thread() is threading.main_thread() else INT64_MAX
    while code == Code.TIMEOUT:
        left = most if deadline is None else min(most, deadline - time.monotonic_ns())
        if left <= 0:
            break
        code = owner.lib.gpuring_wait(mark, FOREVER if left == INT64_MAX else left)
    return code
