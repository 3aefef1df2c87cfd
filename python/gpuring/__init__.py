"""Wait for GPU streams at the speed of spinning and the CPU of sleeping.

`gpuring.synchronize` replaces a stream's, an event's or a device's own `synchronize()`. Any thread may call anything
here, and every failure is an `Error`, or a TypeError for an argument of the wrong type. The library is loaded on
first use.
"""

from ._aio import synchronize_async
from ._devices import close, configure
from ._errors import (
    CapturingError,
    ClosedError,
    Code,
    DeviceLostError,
    DriverError,
    Error,
    ForeignStreamError,
    ForkedError,
    InvalidError,
    LimitError,
    NoDeviceError,
    NoDriverError,
    PlanError,
    StalledError,
    StuckError,
    WaitTimeoutError,
)
from ._health import Histogram, PointStats, Stats, health, poison, stats
from ._sync import synchronize

__version__ = "0.3.0"

__all__ = [
    "CapturingError",
    "ClosedError",
    "Code",
    "DeviceLostError",
    "DriverError",
    "Error",
    "ForeignStreamError",
    "ForkedError",
    "Histogram",
    "InvalidError",
    "LimitError",
    "NoDeviceError",
    "NoDriverError",
    "PlanError",
    "PointStats",
    "StalledError",
    "Stats",
    "StuckError",
    "WaitTimeoutError",
    "close",
    "configure",
    "health",
    "poison",
    "stats",
    "synchronize",
    "synchronize_async",
]
