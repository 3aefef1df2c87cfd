"""A wait means what the driver's own does, and any number that are given up leave nothing behind."""

import asyncio
import ctypes
import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import HOUR, until

import gpuring


@pytest.fixture
def in_thread(engine):
    """Runs a wait in the engine's context."""
    with ThreadPoolExecutor(1, initializer=engine.call, initargs=("cuInit", 0)) as pool:
        yield pool.submit
        gpuring.close()


@pytest.mark.parametrize("behind", ["a first launch", "the default stream"])
def test_a_wait_does_not_last_as_long_as_another_stream(engine, wait, in_thread, behind):
    other, stream = (engine.stream(blocking=behind == "the default stream") for _ in range(2))
    other.work(HOUR)
    stream.work(0.05)
    if behind == "a first launch":
        engine.cuda.standin_lazy(1)
        engine.work(engine.stream().cuda_stream, 0)
        engine.cuda.standin_lazy(0)
    else:
        engine.work(0, 0)
    in_thread(wait, stream).result(timeout=10)
    assert not engine.running(stream.cuda_stream)


def test_a_wait_on_the_default_stream_covers_blocking_streams_and_orders_none(engine, wait, in_thread):
    gated, other = engine.stream(blocking=True), engine.stream(blocking=True)
    finish = engine.gate(gated)
    waiting = in_thread(wait, 0)
    until(lambda: gpuring.stats(0).oldest_wait > 0.05)
    other.work(0)
    until(lambda: not engine.running(other.cuda_stream))
    assert not waiting.done()
    finish()
    waiting.result(timeout=10)


def test_polling_one_kernel_meets_no_limit(engine):
    stream = engine.stream()
    finish = engine.gate(stream)
    for _ in range(1500):
        with pytest.raises(gpuring.WaitTimeoutError):
            gpuring.synchronize(stream, timeout=0)
    threading.Timer(0.02, finish).start()
    gpuring.synchronize(stream)


def test_interrupted_waits_use_nothing_up(engine, request):
    stream, event = engine.stream(), SimpleNamespace(cuda_event=engine.event())
    sources = [[stream], [stream.cuda_stream], [event], []]

    async def interrupt(waits):
        finish = engine.gate(stream)
        engine.call("cuEventRecord", ctypes.c_void_p(event.cuda_event), ctypes.c_void_p(stream.cuda_stream))
        for turn in range(waits // 10):
            source = sources[turn % len(sources)]
            futures = [gpuring.synchronize_async(*source, timeout=0 if i % 2 else None) for i in range(6)]
            for _ in range(4):
                with pytest.raises(gpuring.WaitTimeoutError):
                    gpuring.synchronize(*source, timeout=0)
            for future in futures[::2]:
                future.cancel()
            ended = await asyncio.gather(*futures, return_exceptions=True)
            assert [type(end) for end in ended] == [asyncio.CancelledError, gpuring.WaitTimeoutError] * 3
        finish()
        for source in sources:
            gpuring.synchronize(*source)

    def held_after(waits):
        asyncio.run(interrupt(waits))
        until(lambda: threading.active_count() == 1 and gpuring.stats(0).pending_marks == 0)
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        adoptions, objects = gpuring.stats(0).streams, len(gc.get_objects())
        return SimpleNamespace(events=engine.events(), adoptions=adoptions, objects=objects, mib=resident >> 20)

    before, after = held_after(3000), held_after(request.config.getoption("--interruptions"))
    print(before, after)
    assert after.events <= before.events + 16  # a few may be abandoned, and are then pooled
    assert after.adoptions <= before.adoptions + 2
    assert after.objects <= before.objects + 100
    assert after.mib <= before.mib + 16
