import asyncio
import ctypes
import math
import pickle
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from conftest import HOUR, ROOT, Engine, leave_a_mark, until

import gpuring
from gpuring import _lib, sim


@pytest.mark.parametrize("options", [{}, {"point": "decode", "rows": 9}, {"timeout": math.inf}])
@pytest.mark.parametrize("seconds", [0.002, 0.12])
def test_returns_after_the_work(gpu, seconds, options):
    stream = gpu.stream()
    gpuring.synchronize(stream)
    began = time.monotonic()
    stream.work(seconds)
    gpuring.synchronize(stream, **options)
    assert time.monotonic() - began >= seconds
    assert gpuring.stats(gpu.name).pending_marks == 0
    assert gpuring.health(gpu.name) is None


def test_a_long_wait_keeps_its_mark_and_releases_the_gil(gpu):
    stream = gpu.stream()
    stream.work(HOUR)

    def poison_later():
        until(lambda: gpuring.stats(gpu.name).cancelled >= 3)
        marks = gpuring.stats(gpu.name).pending_marks
        gpuring.poison(ConnectionError("rank 3 is gone"), gpu.name)
        return marks

    with ThreadPoolExecutor() as pool:
        marks = pool.submit(poison_later)
        with pytest.raises(gpuring.DeviceLostError, match="rank 3 is gone"):
            gpuring.synchronize(stream)
    assert marks.result() == 1
    assert isinstance(gpuring.health(gpu.name), gpuring.DeviceLostError)
    assert gpuring.stats(gpu.name).lost


@pytest.mark.parametrize("timeout", [0, 0.01, 0.12])
def test_timeout(gpu, timeout):
    stream = gpu.stream()
    stream.work(HOUR)
    began = time.monotonic()
    with pytest.raises(TimeoutError, match="may still run") as caught:
        gpuring.synchronize(stream, timeout=timeout)
    assert time.monotonic() - began >= timeout
    assert caught.value.code == gpuring.Code.TIMEOUT


def test_the_stall_limit_counts_across_slices(gpu):
    gpuring.configure(quiet=True, stall_after=0.1, stall_limit=0.2)
    stream = gpu.stream()
    stream.work(HOUR)
    with pytest.raises(gpuring.DeviceLostError, match="no progress"):
        gpuring.synchronize(stream, timeout=30)


@pytest.mark.parametrize(("end", "error"), [(gpuring.close, gpuring.ClosedError), (sim.fault, gpuring.DeviceLostError)])
def test_every_wait_ends(end, error):
    streams = [sim.Stream() for _ in range(4)]
    for stream in streams:
        stream.work(HOUR)
    with ThreadPoolExecutor(8) as pool:
        waits = [pool.submit(gpuring.synchronize, stream) for stream in streams * 2]
        until(lambda: gpuring.stats("sim").pending_waits == 8)
        end()
    assert [type(wait.exception()) for wait in waits] == [error] * 8


def test_each_kind_of_stream_finds_its_device(engine, monkeypatch):
    second = Engine(1)
    raw = second.stream().cuda_stream
    monkeypatch.setitem(
        sys.modules, "cupy", SimpleNamespace(cuda=SimpleNamespace(runtime=SimpleNamespace(getDevice=lambda: 1)))
    )
    for handle, stream, device in [
        (raw, SimpleNamespace(cuda_stream=raw, device_index=1), None),
        (0, SimpleNamespace(cuda_stream=0, device_index=1), "cuda:1"),
        (raw, SimpleNamespace(ptr=raw, device_id=1), None),
        (0, SimpleNamespace(ptr=0, device_id=-1), None),
        (raw, SimpleNamespace(__cuda_stream__=lambda: (0, raw)), 1),
        (raw, ctypes.c_void_p(raw), SimpleNamespace(id=1)),
        (raw, raw, ' "CUDA : 1" '),
        (0, 0, None),
    ]:
        second.work(handle, 0.01)
        gpuring.synchronize(stream, device=device)
        second.call("cuStreamQuery", ctypes.c_void_p(handle))
    assert gpuring.stats(0).streams == 0
    for stream in (raw, SimpleNamespace(cuda_stream=0, device_index=1)):
        with pytest.raises(gpuring.ForeignStreamError):
            gpuring.synchronize(stream, device=0)


def test_a_capture_is_refused_and_unharmed(engine):
    stream, graph = engine.stream(), ctypes.c_void_p()
    raw = ctypes.c_void_p(stream.cuda_stream)
    gpuring.synchronize(stream)
    engine.call("cuStreamBeginCapture_v2", raw, 0)
    with pytest.raises(gpuring.CapturingError):
        gpuring.synchronize(stream)
    engine.call("cuStreamEndCapture", raw, ctypes.byref(graph))


@pytest.mark.parametrize("plan", ["auto", "Flag"])
def test_destroyed_streams_are_never_touched(engine, plan):
    gpuring.configure(quiet=True, plan=plan)
    for i in range(600):
        stream = engine.stream()
        if i % 100:
            gpuring.synchronize(stream)
        else:
            stream.work(HOUR)
            leave_a_mark(stream)
        engine.call("cuStreamDestroy_v2", ctypes.c_void_p(stream.cuda_stream))
    assert gpuring.stats(0).streams < 300
    assert engine.violations() == ""


@pytest.mark.parametrize(
    ("options", "error", "says"),
    [
        ({"rows": -1}, gpuring.InvalidError, "rows"),
        ({"rows": 2**64}, gpuring.InvalidError, "rows"),
        ({"rows": 1.5}, TypeError, "rows"),
        ({"expect": -1}, gpuring.InvalidError, "expect"),
        ({"expect": math.nan}, gpuring.InvalidError, "expect"),
        ({"expect": math.inf}, gpuring.InvalidError, "24 hours"),
        ({"timeout": -1}, gpuring.InvalidError, "timeout"),
        ({"timeout": math.nan}, gpuring.InvalidError, "timeout"),
        ({"point": "a\0b"}, gpuring.InvalidError, "NUL"),
        ({"point": "a" * 257}, gpuring.LimitError, "256"),
        ({"device": "cpu"}, gpuring.InvalidError, "cpu"),
        ({"device": "cuda:-1"}, gpuring.InvalidError, "no device"),
        ({"device": 2**32}, gpuring.InvalidError, "number"),
        ({"device": 9}, gpuring.NoDeviceError, "9"),
        ({"stream": 2**64}, gpuring.InvalidError, "handle"),
        ({"stream": None}, TypeError, "NoneType"),
    ],
)
def test_bad_arguments(options, error, says):
    with pytest.raises(error, match=says):
        gpuring.synchronize(**{"stream": 0, **options})


def test_statistics_by_point(gpu):
    stream, names = gpu.stream(), [f"étape {i}" for i in range(20)]
    assert gpuring.stats(gpu.name).points[""].lateness(0.99) == 0
    for name in names * 2:
        stream.work(0.002)
        gpuring.synchronize(stream, point=name, expect=0.002)
    points = gpuring.stats(gpu.name).points
    assert set(points) == {"", *names}
    assert all(points[name].waits == sum(points[name].lateness_counts) == 2 for name in names)
    assert 50e-6 in points[""].lateness_bounds

    def cost_cpu():  # a wait that finds its work done costs none
        stream.work(0.02)
        gpuring.synchronize(stream, point=names[0])
        return gpuring.stats(gpu.name).points[names[0]].cpu > 0

    until(cost_cpu)


def test_lateness_by_share():
    point = gpuring.PointStats(100, 0, 0, 0, 0, 0, 0, (0, 98, 1, 1), (1e-6, 2e-6, 5e-6, math.inf))
    assert [point.lateness(share) for share in (0, 0.98, 0.99, 1)] == [2e-6, 2e-6, 5e-6, math.inf]
    with pytest.raises(gpuring.InvalidError, match="99"):
        point.lateness(99)


def test_an_expected_length_reaches_the_library(monkeypatch):
    told, quick = [], _lib.quick
    monkeypatch.setattr(_lib, "quick", lambda name: lambda stream, ns: told.append((ns, quick(name)(stream, ns))))
    stream = sim.Stream()

    async def main():
        await gpuring.synchronize_async(stream, expect=0.25)

    gpuring.synchronize(stream, expect=0.5)
    gpuring.synchronize(stream)
    asyncio.run(main())
    assert told == [(500_000_000, 0), (250_000_000, 0)]


def test_configure():
    with pytest.raises(gpuring.InvalidError, match="real stream"):
        gpuring.configure(driver=" SIM ")
    gpuring.configure(plan="flag:colour=3")
    with pytest.raises(gpuring.PlanError, match="colour"):
        gpuring.synchronize(0)
    gpuring.configure(backend=" EPOLL ", driver="cuda")
    assert (gpuring.stats().backend, gpuring.stats().driver) == ("epoll", "cuda")
    with pytest.raises(gpuring.InvalidError, match="open already"):
        gpuring.configure()


def test_codes_are_those_of_c_and_survive_pickling():
    header = (ROOT / "capi/gpuring.h").read_text()
    assert [(c.name, str(c.value)) for c in gpuring.Code] == re.findall(r"GPURING_ERR_(\w+) = (\d+)", header)
    for code in [*gpuring.Code, 999]:
        copy = pickle.loads(pickle.dumps(_lib.error(code, "why")))
        assert (copy.code, str(copy)) == (code, "why")


def test_structs_are_those_of_c():
    pinned = (ROOT / "capi/testdata/layout.c").read_text()
    sizes = re.findall(r"^SIZE\(gpuring_(\w+), (\d+)", pinned, re.MULTILINE)
    assert len(sizes) == 7
    for name, size in sizes:
        struct = getattr(_lib, name.title().replace("_", ""))
        assert ctypes.sizeof(struct) == int(size)
        for field, offset, length in re.findall(rf"FIELD\(gpuring_{name}, (\w+), (\d+), (\d+)", pinned):
            assert (getattr(struct, field).offset, getattr(struct, field).size) == (int(offset), int(length))
