"""The waits that engines make besides a stream's: on their own events, on per-thread streams, and on a whole device.

The program prints the speed and CPU of such loops against the frameworks' own waits, and what a timeout or an await
adds to a wait. It then checks that each kind of wait covers its work, and exits non-zero if one does not.
"""

import argparse
import asyncio
import functools
import itertools
import statistics
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import cupy
import torch

import gpuring

SPIN = cupy.RawKernel(
    r"""
extern "C" __global__ void spin(long long cycles) {
  for (long long began = clock64(); clock64() - began < cycles;) {}
}""",
    "spin",
)


def require(holds, what):
    if not holds:
        raise AssertionError(what)


def cycles_per_second():
    torch.cuda._sleep(200_000_000)  # until the clock is up
    torch.cuda.synchronize()
    began = time.perf_counter()
    torch.cuda._sleep(100_000_000)
    torch.cuda.synchronize()
    return 100_000_000 / (time.perf_counter() - began)


def compare(title, ways, rounds):
    """Each way runs a loop and returns its steps. Prints medians of the ratio to the first, and of the cores used."""

    def measure(way):
        began, cpu = time.perf_counter(), time.process_time()
        steps = way()
        elapsed = time.perf_counter() - began
        return steps / elapsed, (time.process_time() - cpu) / elapsed

    names = list(ways)
    runs = {name: [] for name in names}
    for turn in range(rounds + 1):  # the first warms up
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            runs[name].append(measure(ways[name]))
    print(f"{title}\n{'':34}{'steps/s':>9}{'ratio':>8}{'cores':>8}")
    for name, results in runs.items():
        rates, cores = zip(*results[1:], strict=True)
        ratios = [rate / own for rate, (own, _) in zip(rates, runs[names[0]][1:], strict=True)]
        rate, ratio, used = map(statistics.median, (rates, ratios, cores))
        print(f"  {name:32}{rate:9.1f}{ratio:8.3f}{used:8.3f}", flush=True)


class Overlapped:
    """Queues step n+1, and then waits for step n's event and reads its result. A step is three calls, or one graph."""

    def __init__(self, cycles, graphs):
        self.cycles = cycles
        self.counter = torch.zeros(1, dtype=torch.long, device="cuda")
        self.landed = [torch.zeros(1, dtype=torch.long).pin_memory() for _ in range(2)]
        self.results = [landed.numpy() for landed in self.landed]
        self.launches = [functools.partial(self.launch, landed) for landed in self.landed]
        for i, launch in enumerate(self.launches if graphs else ()):
            launch()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                launch()
            self.launches[i] = graph.replay

    def launch(self, landed):
        torch.cuda._sleep(self.cycles)
        landed.copy_(self.counter.add_(1), non_blocking=True)

    def run(self, steps, wait, blocking=False):
        self.counter.zero_()
        previous = None
        for step in range(steps + 1):
            event = None
            if step < steps:
                self.launches[step % 2]()
                event = torch.cuda.Event(blocking=blocking)
                event.record()
            if previous is not None:
                wait(previous)
                require(self.results[(step - 1) % 2][0] == step, "a wait for an event returned early")
            previous = event
        return steps


def per_thread(pool, threads, cycles, steps, wait):
    together = threading.Barrier(threads)

    def loop(_):
        together.wait()
        with cupy.cuda.Stream.ptds as stream:
            for _ in range(steps):
                SPIN((1,), (1,), (cupy.int64(cycles),))
                wait(stream)
            require(stream.done, "a wait for a per-thread stream returned early")
        return steps

    return sum(pool.map(loop, range(threads)))


def stepping(stream, cycles, steps, wait):
    with torch.cuda.stream(stream):
        for _ in range(steps):
            if cycles:
                torch.cuda._sleep(cycles)
            wait(stream)
    return steps


async def awaiting(stream, cycles, steps):
    with torch.cuda.stream(stream):
        for _ in range(steps):
            if cycles:
                torch.cuda._sleep(cycles)
            await gpuring.synchronize_async(stream)
    return steps


def own_wait(waited):
    waited.synchronize()


WAITS = {"the framework's own": own_wait, "gpuring.synchronize": gpuring.synchronize}


def compare_overlapped(rate, step_ms, seconds, rounds):
    steps = max(int(seconds * 1e3 / step_ms), 1)
    for graphs in (False, True):
        loop = Overlapped(int(rate * step_ms / 1e3), graphs)
        ways = {name: functools.partial(loop.run, steps, wait) for name, wait in WAITS.items()}
        ways["Event(blocking=True)"] = functools.partial(loop.run, steps, own_wait, blocking=True)
        compare(f"an overlapped loop on its own events, {step_ms} ms {'graphs' if graphs else 'steps'}", ways, rounds)


def compare_per_thread(rate, step_ms, seconds, rounds):
    work = (int(rate * step_ms / 1e3), max(int(seconds * 1e3 / step_ms), 1))
    with ThreadPoolExecutor(4) as pool:
        ways = {name: functools.partial(per_thread, pool, 4, *work, wait) for name, wait in WAITS.items()}
        compare(f"four threads on CuPy's per-thread streams, {step_ms} ms steps", ways, rounds)


def compare_handovers(rate, seconds, rounds):
    streams = {"a created stream": torch.cuda.Stream(), "the default stream": torch.cuda.default_stream()}
    waits = WAITS | {"with a timeout": lambda stream: gpuring.synchronize(stream, timeout=10)}
    for (kind, stream), micros in itertools.product(streams.items(), (0, 50, 1000)):
        work = (stream, int(rate * micros / 1e6), max(int(seconds / 4 * 1e6 / (micros + 30)), 1))
        ways = {name: functools.partial(stepping, *work, wait) for name, wait in waits.items()}
        ways["gpuring.synchronize_async"] = lambda work=work: asyncio.run(awaiting(*work))
        compare(f"{kind}, {micros} us steps" if micros else f"{kind}, idle", ways, rounds)


def occupy(stream, rate, seconds=0.05):
    with torch.cuda.stream(stream):
        torch.cuda._sleep(int(rate * seconds))
    require(not stream.query(), "the work was over before the wait began")


def whole_device(rate):
    side = torch.cuda.Stream()

    async def awaited():
        await gpuring.synchronize_async()

    for wait in (gpuring.synchronize, lambda: gpuring.synchronize(timeout=10), lambda: asyncio.run(awaited())):
        occupy(side, rate)
        wait()
        require(side.query(), "a wait for the device left a side stream running")


def check_event(rate, stream, event, record):
    gpuring.synchronize(event)  # never recorded
    occupy(stream, rate)
    record()
    occupy(stream, rate, 0.1)
    began = time.perf_counter()
    gpuring.synchronize(event)
    require(time.perf_counter() - began > 0.02, f"the wait for {event!r} returned early")
    require(not stream.query(), f"the wait for {event!r} covered later work")
    stream.synchronize()


def torch_and_cupy(rate):
    stream = torch.cuda.Stream()
    generic = torch.Stream(stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type)
    occupy(stream, rate)
    gpuring.synchronize(generic)
    require(stream.query(), "the wait for a torch.Stream returned early")
    for event, on in [
        (torch.cuda.Event(), stream),
        (torch.Event("cuda"), generic),
        (cupy.cuda.Event(), cupy.cuda.ExternalStream(stream.cuda_stream)),
    ]:
        check_event(rate, stream, event, lambda event=event, on=on: event.record(on))


def numba_objects(rate):
    try:
        from numba import cuda
    except ImportError:
        return "skipped, as Numba is not installed"
    stream = torch.cuda.Stream()
    theirs, event = cuda.external_stream(stream.cuda_stream), cuda.event()
    occupy(stream, rate)
    gpuring.synchronize(theirs)
    require(stream.query(), "the wait for Numba's stream returned early")
    return check_event(rate, stream, event, lambda: event.record(theirs))


def beside_a_free(rate):
    """A free waits for the running kernel, and holds up every record meanwhile."""
    busy, event = torch.cuda.Stream(), torch.cuda.Event()
    idle = torch.cuda.Stream()
    torch.empty(1 << 26, device="cuda")

    def timed(wait):
        began = time.perf_counter()
        try:
            wait()
        except gpuring.WaitTimeoutError:
            return time.perf_counter() - began, "timed out"
        return time.perf_counter() - began, "returned"

    async def start_many():
        return [gpuring.synchronize_async(busy) for _ in range(20)]

    loop = asyncio.new_event_loop()
    occupy(busy, rate, 1.2)
    event.record(busy)
    gpuring.close()  # so that the device, too, is new to the first of these waits
    with ThreadPoolExecutor() as pool:
        freeing = pool.submit(torch.cuda.empty_cache)
        time.sleep(0.05)
        futures = []
        results = {
            "a first wait": timed(lambda: gpuring.synchronize(busy, timeout=0.1)),
            "an event": timed(lambda: gpuring.synchronize(event, timeout=0.1)),
            "the device": timed(lambda: gpuring.synchronize(timeout=0.1)),
            "20 awaits begun": timed(lambda: futures.extend(loop.run_until_complete(start_many()))),
            "an idle stream": timed(lambda: gpuring.synchronize(idle)),
        }
        said = "; ".join(f"{name} {how} in {took * 1e3:.1f} ms" for name, (took, how) in results.items())
        require(not freeing.done(), f"the free was over first: {said}")
    loop.run_until_complete(asyncio.gather(*futures))
    loop.close()
    require(busy.query(), "an await returned early")
    require(all(took < 0.15 for took, _ in results.values()), said)
    return f"ok: {said}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4, help="of each comparison; 0 for none")
    parser.add_argument("--seconds", type=float, default=0.5, help="of each round, at most 10")
    parser.add_argument("--step-ms", type=float, default=5, help="from 0.01 to 1000")
    args = parser.parse_args()
    if args.rounds < 0 or not 0 < args.seconds <= 10 or not 0.01 <= args.step_ms <= 1000:
        parser.error("a number is out of its range")
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU")
    gpuring.configure(stall_limit=30)
    rate = cycles_per_second()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, CuPy {cupy.__version__}")

    def comparisons(rate):
        if not args.rounds:
            return "skipped"
        compare_overlapped(rate, args.step_ms, args.seconds, args.rounds)
        compare_per_thread(rate, args.step_ms, args.seconds, args.rounds)
        return compare_handovers(rate, args.seconds, args.rounds)

    failed = False
    for check in (whole_device, torch_and_cupy, numba_objects, beside_a_free, comparisons):
        try:
            verdict = check(rate) or "ok"
        except Exception:
            traceback.print_exc()
            verdict, failed = "FAILED", True
        print(f"{check.__name__}: {verdict}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
