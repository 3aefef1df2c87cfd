"""Health, statistics and poisoning. Each call opens its device if need be."""

import ctypes
import itertools
import math
from dataclasses import dataclass, field

from . import _lib
from ._devices import Device
from ._errors import Code, Error, InvalidError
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
class PointStats:
    """What waiting has cost at one point. Times are in seconds, and the counts only grow.

    A wait's lateness is an upper bound on how long after the end of its work that was seen.
    """

    waits: int
    cpu: float
    # The waits that may have been late, by cause.
    surprises: int  # the work ended when that was not expected
    late_wakeups: int  # a sleep lasted longer than was asked
    busy_loops: int  # the thread that looked was serving other waits
    bells: int  # a host callback was slow to wake the waiter
    lateness_total: float
    lateness_counts: tuple[int, ...]  # each is of those above the bound before, up to its own
    lateness_bounds: tuple[float, ...]  # the last is infinite

    def lateness(self, share: float) -> float:
        """Returns the least bound that this share of the waits, such as 0.99, stayed within. With no waits it is 0."""
        if not 0 <= share <= 1:
            raise InvalidError(f"the share is {share}, and must be from 0 to 1")
        counted = zip(itertools.accumulate(self.lateness_counts), self.lateness_bounds, strict=True)
        return next((bound for within, bound in counted if within and within / self.waits >= share), 0.0)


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
    points: dict[str, PointStats] = field(default_factory=dict, hash=False)  # by name; "" is for waits with none


def _histogram(raw: _lib.Histogram) -> Histogram:
    return Histogram(tuple(raw.counts), raw.sum_ns / 1e9)


def _point(raw: _lib.PointStats) -> PointStats:
    return PointStats(
        waits=raw.waits,
        cpu=raw.cpu_ns / 1e9,
        surprises=raw.surprises,
        late_wakeups=raw.late_wakeups,
        busy_loops=raw.busy_loops,
        bells=raw.bells,
        lateness_total=raw.lateness_sum_ns / 1e9,
        lateness_counts=tuple(raw.lateness_counts),
        lateness_bounds=(*(bound / 1e9 for bound in raw.lateness_bounds_ns[:-1]), math.inf),
    )


def _points(owner: Device) -> dict[str, PointStats]:
    count = ctypes.c_size_t(8)
    while True:
        raw = (_lib.PointStats * count.value)(_lib.PointStats(ctypes.sizeof(_lib.PointStats)))
        _lib.check(owner.lib.gpuring_get_point_stats(owner.handle, raw, len(raw), count))
        if count.value <= len(raw):
            return {point.name.decode(errors="replace"): _point(point) for point in raw[: count.value]}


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
        points=_points(owner),
    )
