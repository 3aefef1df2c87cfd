"""What can be waited for: each library's streams and events, other contexts, per-thread streams and whole devices."""

import asyncio
import ctypes
import gc
import shutil
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from conftest import HOUR, STANDIN, Engine, Wrapper, child, leave_a_mark, until

import gpuring


def instance(name, **attributes):
    return type(name, (), attributes)()


def torch_device(kind="cuda", index=0):
    return SimpleNamespace(type=kind, index=index)


STREAMS = {
    "no device_index": lambda raw: SimpleNamespace(cuda_stream=raw),
    "torch.Stream": lambda raw: SimpleNamespace(native_handle=raw, stream_id=7, device_index=0, device=torch_device()),
    "Numba": lambda raw: instance("Stream", handle=ctypes.c_void_p(raw)),
    "the protocol and a ptr": lambda raw: SimpleNamespace(__cuda_stream__=lambda: (0, raw), ptr=raw),
    "the protocol and an id": lambda raw: SimpleNamespace(__cuda_stream__=lambda: (0, raw), stream_id=7),
    "PyCUDA": lambda raw: instance("Stream", handle=raw),
    "cuda.bindings": lambda raw: instance("cudaStream_t", getPtr=None, __int__=lambda _: raw),
}

EVENTS = {
    "torch.cuda.Event": lambda raw: SimpleNamespace(cuda_event=raw, device=torch_device()),
    "torch.Event": lambda raw: SimpleNamespace(event_id=raw, device=torch_device(index=None)),
    "CuPy": lambda raw: instance("Event", ptr=raw),
    "Numba": lambda raw: instance("Event", handle=ctypes.c_void_p(raw)),
    "Numba on cuda.bindings": lambda raw: instance("Event", handle=instance("CUevent", __int__=lambda _: raw)),
}


@pytest.mark.parametrize("kind", STREAMS)
def test_streams(engine, kind):
    stream = engine.stream()
    stream.work(0.02)
    gpuring.synchronize(STREAMS[kind](stream.cuda_stream))
    assert not engine.running(stream.cuda_stream)


@pytest.mark.parametrize("busy", [False, True])
def test_a_reused_handle_does_not_wait_for_the_destroyed_stream(engine, wait, busy):
    old, new = engine.stream(), engine.stream()
    old.work(HOUR)
    leave_a_mark(old)
    engine.call("cuStreamDestroy_v2", ctypes.c_void_p(old.cuda_stream))
    engine.call("standin_reuse", ctypes.c_void_p(old.cuda_stream), ctypes.c_void_p(new.cuda_stream))
    if busy:
        new.work(0.02)
    with ThreadPoolExecutor(1) as pool:
        try:
            pool.submit(wait, old).result(timeout=10)
        finally:
            gpuring.close()
    assert not engine.running(new.cuda_stream)


@pytest.mark.parametrize("wrap", [int, ctypes.c_void_p, lambda raw: SimpleNamespace(__cuda_stream__=lambda: (0, raw))])
def test_a_bare_stream_of_device_0_is_served_while_another_is_current(engine, wait, wrap):
    stream = engine.stream()
    stream.work(0.02)
    Engine(1)
    wait(wrap(stream.cuda_stream))
    assert not engine.running(stream.cuda_stream)


def test_finding_the_current_device_does_not_start_the_driver_again(engine):
    gpuring.synchronize(0)
    before = engine.cuda.standin_calls(b"cuInit")
    gpuring.synchronize(0)
    assert engine.cuda.standin_calls(b"cuInit") == before


def test_a_torch_stream_from_before_native_handle(engine, monkeypatch):
    stream = engine.stream()
    cuda = SimpleNamespace(Stream=lambda stream_id, device_index, device_type: {7: stream}[stream_id])
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    stream.work(0.02)
    gpuring.synchronize(SimpleNamespace(stream_id=7, device_index=0, device_type=1, device=torch_device()))
    assert not engine.running(stream.cuda_stream)


@pytest.mark.parametrize(
    ("source", "error", "says"),
    [
        (SimpleNamespace(native_handle=5, device_index=0, device=torch_device("xpu")), gpuring.InvalidError, "xpu"),
        (SimpleNamespace(__cuda_stream__=lambda: (1, 5)), gpuring.InvalidError, "version 1"),
        (instance("MemoryPointer", ptr=5, device_id=0, mem=None), TypeError, "MemoryPointer"),
        (instance("PinnedMemory", ptr=5), TypeError, "PinnedMemory"),
        (instance("Context", handle=5), TypeError, "Context"),
        (asyncio.Event(), TypeError, "Event"),
    ],
)
def test_other_handles_never_reach_the_driver(source, error, says):
    with pytest.raises(error, match=says):
        gpuring.synchronize(source)


@pytest.mark.parametrize("kind", EVENTS)
def test_an_event_covers_only_the_work_before_it(engine, kind, wait):
    stream = engine.stream()
    stream.work(0.02)
    raw = engine.event(stream.cuda_stream)
    stream.work(HOUR)
    wait(EVENTS[kind](raw))
    engine.call("cuEventQuery", ctypes.c_void_p(raw))


def test_an_event_that_was_never_recorded_is_done(engine, wait):
    wait(SimpleNamespace(cuda_event=0, device=None))
    wait(SimpleNamespace(cuda_event=engine.event()))


def test_an_event_can_be_recorded_again_after_its_wait(engine, wait):
    stream, raw = engine.stream(), engine.event()
    for _ in range(3):
        stream.work(0.01)
        engine.call("cuEventRecord", ctypes.c_void_p(raw), ctypes.c_void_p(stream.cuda_stream))
        wait(SimpleNamespace(cuda_event=raw))
        assert not engine.running(stream.cuda_stream)


def test_an_event_lives_through_its_wait_and_is_left_alone_after(engine):
    stream = engine.stream()

    def owned_event():
        event = Wrapper(cuda_event=engine.event(stream.cuda_stream))
        return event, weakref.finalize(event, engine.call, "cuEventDestroy_v2", ctypes.c_void_p(event.cuda_event))

    async def main():
        stream.work(0.01)
        for ending in ("done", "timeout", "cancel"):
            event, destroyed = owned_event()
            future = gpuring.synchronize_async(event, timeout=0.01 if ending == "timeout" else None)
            del event
            gc.collect()
            assert destroyed.alive
            if ending == "cancel":
                future.cancel()
            await asyncio.gather(future, return_exceptions=True)
            assert gpuring.stats(0).pending_marks == 0
            while destroyed.alive:
                await asyncio.sleep(0.001)
            stream.work(HOUR)

    asyncio.run(main())
    event, destroyed = owned_event()
    with pytest.raises(gpuring.WaitTimeoutError):
        gpuring.synchronize(event, timeout=0.01)
    del event
    until(lambda: gc.collect() >= 0 and not destroyed.alive)
    assert gpuring.stats(0).pending_marks == 0


@pytest.mark.parametrize("plan", ["auto", "flag"])
def test_a_new_event_for_each_step_meets_no_limit(engine, plan):
    gpuring.configure(quiet=True, plan=plan)
    for _ in range(600):
        gpuring.synchronize(SimpleNamespace(cuda_event=engine.event()))
    until(lambda: gpuring.stats(0).streams < 300)


def test_the_whole_device_covers_side_streams(wait):
    engine = Engine(own_context=True)
    streams = [engine.stream() for _ in range(3)]
    for i, stream in enumerate(streams):
        stream.work(0.01 * (i + 1))
    wait()
    assert not any(engine.running(stream.cuda_stream) for stream in streams)


def test_the_default_stream_is_that_of_the_current_context(engine, wait):
    engines = [engine, Engine(own_context=True), Engine(1, own_context=True)]
    for current in engines * 3:
        for raw in (0, 1, current.stream().cuda_stream):
            current.work(raw, 0.005)
            wait(raw)
            assert not current.running(raw)


def test_each_thread_has_its_own_per_thread_stream(engine, wait):
    def steps(_):
        for _ in range(5):
            engine.work(2, 0.005)
            wait(SimpleNamespace(ptr=2, device_id=-1))
            assert not engine.running(2)

    for _ in range(2):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(steps, range(4)))


def test_a_new_thread_does_not_try_the_streams_of_those_that_ended(engine):
    def first_wait():
        before = engine.cuda.standin_calls(b"cuCtxGetCurrent")
        gpuring.synchronize(2)
        return engine.cuda.standin_calls(b"cuCtxGetCurrent") - before

    calls = []
    for _ in range(30):
        with ThreadPoolExecutor(1) as pool:
            calls.append(pool.submit(first_wait).result())
    assert sorted(calls)[15] <= calls[1]


HIP_PROGRAM = """
    import ctypes, os, sys
    from ctypes import byref, c_uint64, c_void_p
    from types import SimpleNamespace as Names
    hip, module, kernel = ctypes.CDLL(os.environ["COPY"]), c_void_p(), c_void_p()
    assert hip.hipInit(0) == hip.hipModuleLoadData(byref(module), b"x") == 0
    assert hip.hipModuleGetFunction(byref(kernel), module, b"busy") == 0
    values = [c_uint64(200_000_000), c_uint64(), c_uint64()]
    pointers = (c_void_p * 3)(*map(ctypes.addressof, values))
    %s
    assert hip.hipModuleLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, None, pointers, None) == 0
    gpuring.synchronize(stream)
    print(hip.hipStreamQuery(None), gpuring.stats().driver)
"""

BOTH_VENDORS = 'ctypes.CDLL(os.environ["GPURING_CUDA_LIBRARY"]).cuInit(0); '


@pytest.mark.parametrize(
    "setup",
    [
        "stream = 0",
        BOTH_VENDORS + "stream = Names(cuda_stream=0, device_index=0); sys.modules['torch'] = Names("
        "version=Names(hip='6.4', cuda=None), cuda=Names(is_initialized=lambda: True, current_device=int))",
        BOTH_VENDORS + "stream = Names(ptr=0, device_id=-1); "
        "sys.modules['cupy'] = Names(cuda=Names(runtime=Names(is_hip=True, getDevice=int)))",
    ],
)
def test_a_bundled_hip_library_is_the_one_that_serves(tmp_path, setup):
    copy = shutil.copy(STANDIN.with_name("libamdhip64.so.7"), tmp_path / "libamdhip64.so")
    assert child(HIP_PROGRAM % setup, COPY=str(copy), LD_LIBRARY_PATH=str(STANDIN.parent)).split() == ["0", "hip"]


def test_a_configured_vendor_refuses_the_other_ones_streams(engine, monkeypatch):
    gpuring.configure(driver="CUDA")
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(version=SimpleNamespace(hip="6.4")))
    with pytest.raises(gpuring.ForeignStreamError, match="hip"):
        gpuring.synchronize(engine.stream())


def test_a_device_is_the_same_whoever_names_its_vendor(engine, monkeypatch):
    stream = engine.stream()
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", SimpleNamespace(version=SimpleNamespace(cuda="13.0")))
        gpuring.synchronize(stream)
        gpuring.poison("by number", 0)
        with pytest.raises(gpuring.DeviceLostError, match="by number"):
            gpuring.synchronize(stream)
