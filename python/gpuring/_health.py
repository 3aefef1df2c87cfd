"""Health, statistics and poisoning. Each call opens its device if need be."""

import ctypes
from dataclasses import dataclass

from . import _lib
from ._errors import Code, Error
from ._streams import named


def health(device: object = None) -> Error | None:
    """Returns None for a healthy device, or else a DeviceLostError, StuckError or StalledError, without raising it.

    The last two clear by themselves. It never blocks. Asked repeatedly, it shows any fault within a second.
    """
    owner = named(device)
    code = owner.lib.gpuring_health(owner.handle)
    if code == Code.FORKED:
        raise _lib.failure(code)
    return _lib.failure(code) if code else None


def poison(cause: str | BaseException, device: object = None) -> None:
    """Gives a device up, for a failure that only the caller knows of, such as a dead peer.

    Every wait on it ends, now and later, with a DeviceLostError that names the cause.
    """
    owner = named(device)
    said = cause if isinstance(cause, str) else repr(cause)
    _lib.check(owner.lib.gpuring_poison(owner.handle, _lib.text(said.replace("\0", "\\0"), "cause")))


@dataclass(frozen=True)
class Histogram:
    """counts[i] is of the durations above 2**(i-1) µs, up to 2**i µs. The first and last buckets are open."""

    counts: tuple[int, ...]
    total: float


@dataclass(frozen=True)
class Stats:
    """A snapshot of a device. Times are in seconds, and everything from `served_by_callers` on only grows."""

    driver: str
    name: str
    backend: str
    fallback: str  # why another backend runs than was asked for, or ""
    lost: bool
    streams: int
    pending_marks: int
    pending_waits: int
    oldest_wait: float
    served_by_callers: int
    served_by_loop: int
    cancelled: int  # with timeouts, and the slices of long waits
    failed: int
    stalls: int
    wakeups: int
    caller_asleep: float
    loop_asleep: float
    loop_spinning: float
    wait_time: Histogram
    loop_lag: Histogram


def _histogram(raw: _lib.Histogram) -> Histogram:
    return Histogram(tuple(raw.counts), raw.sum_ns / 1e9)


def stats(device: object = None) -> Stats:
    """Returns a snapshot of a device, lost or not. It makes no driver call."""
    owner = named(device)
    info, raw = owner.info(), _lib.Stats(ctypes.sizeof(_lib.Stats))
    _lib.check(owner.lib.gpuring_get_stats(owner.handle, raw))
    return Stats(
        driver=info.driver.decode(),
        name=info.name.decode(errors="replace"),
        backend=info.backend.decode(),
        fallback=info.fallback.decode(errors="replace"),
        lost=bool(raw.lost),
        streams=raw.streams,
        pending_marks=raw.pending_marks,
        pending_waits=raw.pending_waits,
        oldest_wait=raw.oldest_wait_ns / 1e9,
        served_by_callers=raw.served_by_callers,
        served_by_loop=raw.served_by_loop,
        cancelled=raw.cancelled,
        failed=raw.failed,
        stalls=raw.stalls,
        wakeups=raw.wakeups,
        caller_asleep=raw.caller_asleep_ns / 1e9,
        loop_asleep=raw.loop_asleep_ns / 1e9,
        loop_spinning=raw.loop_spinning_ns / 1e9,
        wait_time=_histogram(raw.wait_time),
        loop_lag=_histogram(raw.loop_lag),
    )
