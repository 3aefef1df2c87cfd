"""Waits beside another thread's free or pageable copy, during which the driver makes and records no event."""

import asyncio
import ctypes
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import HOUR, Wrapper, until

import gpuring

HELD_UP = ("cuEventCreate", "cuEventRecord", "cuCtxRecordEvent", "cuStreamDestroy_v2", "cuEventDestroy_v2")


class Owner:
    def __init__(self, raw):
        self.cuda_stream = raw


@pytest.fixture
def held_up(engine):
    gpuring.stats(0)  # opens the device
    return engine.holding_up(*HELD_UP)


def records_held_up(engine):
    return sum(engine.cuda.standin_hung(symbol.encode()) for symbol in HELD_UP)


def times_out(*stream, timeout=0.01):
    with pytest.raises(gpuring.WaitTimeoutError):
        gpuring.synchronize(*stream, timeout=timeout)


@pytest.mark.parametrize("timeout", [None, 0, HOUR])
def test_an_idle_stream_returns(engine, held_up, timeout):
    def returns():
        try:
            gpuring.synchronize(engine.stream(), timeout=timeout)
        except gpuring.WaitTimeoutError:  # on a busy host, the thread that asks may outlast a timeout of 0
            return False
        return True

    with held_up:
        until(returns)


@pytest.mark.parametrize("timeout", [0, 0.01, 0.12])
@pytest.mark.parametrize("warm", [False, True])
def test_a_timeout_is_honoured(engine, held_up, timeout, warm):
    stream = engine.stream()
    if warm:
        stream.work(0.01)
        gpuring.synchronize(stream)
    stream.work(HOUR)
    event = Wrapper(cuda_event=engine.event(stream.cuda_stream))
    with held_up:
        for waited in ([stream], [event], []):
            times_out(*waited, timeout=timeout)


def test_a_wait_goes_on_once_the_driver_does(engine, held_up):
    stream = engine.stream()
    finish = engine.gate(stream)
    with ThreadPoolExecutor(1) as pool:
        try:
            with held_up:
                wait = pool.submit(gpuring.synchronize, stream, timeout=HOUR)
                until(lambda: records_held_up(engine) > 0)
                times_out(stream, timeout=0.02)
            until(lambda: gpuring.stats(0).pending_waits == 1)
            assert not wait.done()
        finally:
            finish()
        wait.result()


def test_retries_leave_one_record_behind_and_see_the_stream_idle(engine, held_up):
    stream = engine.stream()
    finish = engine.gate(stream)
    with held_up:
        for _ in range(10):
            times_out(stream, timeout=0)
        until(lambda: records_held_up(engine) > 0)
        assert records_held_up(engine) == 1
        finish()
        until(lambda: not engine.running(stream.cuda_stream))
        gpuring.synchronize(stream, timeout=HOUR)
        gpuring.synchronize(stream)


def test_a_wait_ends_with_its_stream(engine, held_up, wait):
    stream = engine.stream()
    stream.work(0.05)
    with ThreadPoolExecutor(1) as pool, held_up:
        pool.submit(wait, stream).result(timeout=10)
    assert not engine.running(stream.cuda_stream)


@pytest.mark.parametrize("ending", ["timeout", "cancel"])
def test_a_raw_stream_may_be_destroyed_once_its_wait_has_ended(engine, ending):
    streams = [engine.stream() for _ in range(16)]
    gpuring.stats(0)

    async def main():
        with engine.holding_up("cuEventCreate", "cuEventRecord"):
            for stream in streams:
                stream.work(HOUR)
                if ending == "timeout":
                    times_out(stream.cuda_stream)
                else:
                    gpuring.synchronize_async(stream.cuda_stream).cancel()
                engine.call("cuStreamDestroy_v2", ctypes.c_void_p(stream.cuda_stream))
        until(lambda: records_held_up(engine) == 0)

    asyncio.run(main())
    gpuring.close()  # which waits for every call
    assert engine.violations() == ""


def test_the_first_wait_on_the_default_stream_keeps_its_deadline(engine):
    stream = engine.stream(blocking=True)
    stream.work(HOUR)
    gpuring.close()
    with engine.holding_up("cuCtxGetFlags", *HELD_UP):
        times_out(stream)
        times_out(0)


def test_streams_whose_waits_were_cancelled_are_let_go(engine, held_up):
    handles = [engine.stream().cuda_stream for _ in range(600)]  # now, since making one can wait for the device
    made = engine.stream()
    made.work(HOUR)
    kept = weakref.WeakSet()

    async def main():
        for handle in handles:
            stream = Owner(handle)
            engine.call("cuStreamWaitEvent", ctypes.c_void_p(stream.cuda_stream), event, 0)
            kept.add(stream)
            gpuring.synchronize_async(stream).cancel()

    event = ctypes.c_void_p(engine.event(made.cuda_stream))
    with held_up:
        asyncio.run(main())
        until(lambda: gc.collect() >= 0 and not kept)
    assert gpuring.stats(0).streams <= 257


def test_an_object_is_kept_alive_while_a_call_that_outlasts_its_wait_uses_it(engine):
    made = engine.stream()
    made.work(HOUR)
    stream = Owner(made.cuda_stream)
    kept = weakref.ref(stream)
    with engine.holding_up("cuStreamQuery"):  # as beside a launch on its full queue
        times_out(stream)
        del stream
        gc.collect()
        assert kept() is not None
    until(lambda: gc.collect() >= 0 and kept() is None)


def test_the_event_loop_goes_on(engine, held_up):
    busy, idle = engine.stream(), engine.stream()

    async def main():
        finish = engine.gate(busy)
        busy.work(0.02)
        event = ctypes.c_void_p(engine.event(busy.cuda_stream))
        with held_up:
            waits = [gpuring.synchronize_async(busy) for _ in range(40)]
            waits.pop().cancel()
            with pytest.raises(gpuring.WaitTimeoutError):
                await gpuring.synchronize_async(busy, timeout=0.01)
            await gpuring.synchronize_async(idle)
            gpuring.synchronize(idle)
            assert not any(wait.done() for wait in waits)
        finish()
        await asyncio.gather(*waits)
        engine.call("cuEventQuery", event)  # the record of the cancelled wait may still be on the stream

    asyncio.run(main())


def test_an_event_is_awaited_however_many_records_are_held_up(engine, held_up):
    stream, *others = streams = [engine.stream() for _ in range(20)]
    for each in streams:
        each.work(HOUR)
    event = Wrapper(cuda_event=engine.event(stream.cuda_stream))
    with ThreadPoolExecutor(1) as pool, held_up:
        for other in others:
            times_out(other, timeout=0)
        pool.submit(times_out, event).result(timeout=10)


def test_poison_ends_a_wait_whose_record_is_under_way(engine, held_up):
    stream = engine.stream()
    stream.work(HOUR)

    async def main():
        with held_up:
            wait = gpuring.synchronize_async(stream)
            gpuring.poison("rank 3 is gone", 0)
            with pytest.raises(gpuring.DeviceLostError, match="rank 3"):
                await wait

    asyncio.run(main())


def test_a_record_that_fails_late_fails_its_wait(engine):
    stream = engine.stream()
    stream.work(HOUR)
    gpuring.stats(0)

    async def main():
        with engine.holding_up("cuEventCreate"):
            wait = gpuring.synchronize_async(stream)
            engine.cuda.standin_fail_next(b"cuEventRecord", 2)
        with pytest.raises(gpuring.DriverError, match="cuEventRecord"):
            await wait

    asyncio.run(main())


def test_evicting_adoptions_holds_up_no_wait(engine, held_up):
    streams = [engine.stream() for _ in range(600)]
    busy = engine.stream()
    busy.work(HOUR)
    with held_up:
        for _ in range(3):
            times_out(busy)
        for stream in streams:
            gpuring.synchronize(stream, timeout=HOUR)
    until(lambda: gpuring.stats(0).streams < 300)
    for stream in streams:
        engine.call("cuStreamDestroy_v2", ctypes.c_void_p(stream.cuda_stream))
