"""The error codes, and their exceptions."""

import enum


class Code(enum.IntEnum):
    """What kind of failure an error is. The numbers are the same in Go and C."""

    INTERNAL = 1
    INVALID = 2
    PLAN = 3
    CLOSED = 4
    CANCELLED = 5
    TIMEOUT = 6
    LIMIT = 7
    UNSUPPORTED = 8
    NO_LOOP = 9
    BACKEND = 10
    FALLBACK = 11
    NO_DRIVER = 12
    NO_DEVICE = 13
    DRIVER = 14
    DEVICE_LOST = 15
    STALLED = 16
    STUCK = 17
    CAPTURING = 18
    FOREIGN_STREAM = 19
    SELF_WAIT = 20
    PANIC = 21
    DO_NOT_REUSE = 22
    DEADLOCKED = 23
    IO = 24
    BAD_HANDLE = 25
    FORKED = 26
    ABANDONED = 27
    REFUSED = 28
    NOT_SUBMITTED = 29
    INDETERMINATE = 30
    SUBMITTED = 31
    NO_ENTRY = 32
    NO_CAPABILITY = 33
    DRIVER_CHANGED = 34


class Error(RuntimeError):
    """Any failure of gpuring. It is a RuntimeError, as PyTorch's and CuPy's are."""

    code: int = Code.INTERNAL


class InvalidError(Error, ValueError):
    """A bad argument."""

    code = Code.INVALID


class PlanError(InvalidError):
    """Plan text that does not parse."""

    code = Code.PLAN


class ClosedError(Error):
    """The device was closed during the wait. The work may still run."""

    code = Code.CLOSED


class WaitTimeoutError(Error, TimeoutError):
    """The wait's time ran out. The work may still run."""

    code = Code.TIMEOUT


class LimitError(Error):
    """A stated limit is reached, and nothing was accepted."""

    code = Code.LIMIT


class NoDriverError(Error):
    """The vendor's library cannot be loaded."""

    code = Code.NO_DRIVER


class NoDeviceError(Error):
    """The driver has no such device."""

    code = Code.NO_DEVICE


class DriverError(Error):
    """A driver call failed, and the device is still usable."""

    code = Code.DRIVER


class DeviceLostError(Error):
    """The device has faulted or was poisoned, for good."""

    code = Code.DEVICE_LOST


class StalledError(Error):
    """An awaited stream makes no progress."""

    code = Code.STALLED


class StuckError(Error):
    """A driver call does not return."""

    code = Code.STUCK


class CapturingError(Error):
    """The stream is capturing a graph. The capture is unharmed."""

    code = Code.CAPTURING


class ForeignStreamError(Error):
    """The stream is of another device or vendor library, or its context is destroyed."""

    code = Code.FOREIGN_STREAM


class ForkedError(Error):
    """This process is a fork of one that had already used gpuring."""

    code = Code.FORKED


_CLASSES = {kind.code: kind for kind in (*Error.__subclasses__(), PlanError)}


def error(code: int, message: str) -> Error:
    """Returns the exception for a code."""
    kind = _CLASSES.get(code, Error)
    failure = kind(message.removeprefix("gpuring: "))
    if kind is Error:
        failure.code = next((known for known in Code if known == code), code)
    return failure
