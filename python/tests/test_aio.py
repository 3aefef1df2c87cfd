import asyncio
import gc
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import HOUR, until

import gpuring
from gpuring import sim

# Seconds for which a call with a timeout, or an await, lets another thread make its mark. On a busy host that thread
# may take longer, which the library cannot tell from a driver that holds it up.
PATIENCE = 0.005


async def marked(stream, seconds, **options):
    """Queues work, and returns a future whose mark was made within its call. Only a quick call proves that."""
    for _ in range(1000):
        stream.work(seconds)
        began = time.monotonic()
        future = gpuring.synchronize_async(stream, **options)
        if time.monotonic() - began < PATIENCE:
            return future
        future.cancel()
        await gpuring.synchronize_async(stream)
    pytest.fail("every call waited out its patience")


def test_a_future_covers_only_earlier_work(gpu):
    async def main():
        stream, began = gpu.stream(), time.monotonic()
        first = await marked(stream, 0.02, point="decode", rows=3, timeout=HOUR)
        stream.work(HOUR)
        second = gpuring.synchronize_async(stream)
        await first
        assert time.monotonic() - began >= 0.02
        assert not second.done()

    asyncio.run(main())


def test_cancel_and_timeout_end_the_wait(gpu):
    async def main():
        stream = gpu.stream()
        stream.work(HOUR)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(gpuring.synchronize_async(stream), 0.01)
        with pytest.raises(gpuring.WaitTimeoutError):
            await gpuring.synchronize_async(stream, timeout=0.01)
        await asyncio.sleep(0)
        assert gpuring.stats(gpu.name).pending_waits == 0

    asyncio.run(main())


def test_finished_work_does_not_time_out(gpu):
    async def main():
        stream = gpu.stream()
        wait = await marked(stream, 0, timeout=0)
        gpuring.synchronize(stream)
        assert await wait is None

    asyncio.run(main())


def test_waits_on_one_handle_share_nothing(engine):
    """Otherwise the end of a new stream's mark would end that of a destroyed one with the same handle."""

    async def main():
        stream = engine.stream()
        stream.work(HOUR)
        for _ in range(3):
            gpuring.synchronize_async(stream)
        assert gpuring.stats(0).streams == 3

    asyncio.run(main())


def test_several_loops(gpu):
    async def steps(stream):
        for _ in range(10):
            began = time.monotonic()
            stream.work(0.001)
            await gpuring.synchronize_async(stream)
            assert time.monotonic() - began >= 0.001

    async def main():
        return await asyncio.gather(*(steps(gpu.stream()) for _ in range(20)))

    with ThreadPoolExecutor() as pool:
        assert [len(ended) for ended in pool.map(asyncio.run, [main() for _ in range(3)])] == [20] * 3


@pytest.mark.parametrize(
    ("end", "error", "says"),
    [(sim.fault, gpuring.DeviceLostError, "700"), (gpuring.close, gpuring.ClosedError, "clos")],
)
def test_every_future_ends(end, error, says):
    async def main():
        stream = sim.Stream()
        stream.work(HOUR)
        waits = [gpuring.synchronize_async(stream) for _ in range(150)]
        end()
        for wait in waits:
            with pytest.raises(error, match=says):
                await wait

    asyncio.run(main())


def test_a_closed_loop_leaves_nothing():
    stream = sim.Stream()
    stream.work(HOUR)

    async def abandon():
        gpuring.synchronize_async(stream)

    def descriptors_after(loops):
        for _ in range(loops):
            asyncio.run(abandon())
        gc.collect()
        until(lambda: gpuring.stats("sim").pending_waits == 0)
        return len(os.listdir("/proc/self/fd"))

    assert descriptors_after(1) == descriptors_after(20)
