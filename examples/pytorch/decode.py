"""Greedy decoding with a sync every step, under three ways of waiting.

The model has random weights and about a billion parameters, and each step is one replay of a CUDA graph. The program
prints each way's speed and CPU, then checks gpuring on other streams. It exits non-zero if a token or a check is wrong.
"""

import argparse
import asyncio
import gc
import statistics
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F

import gpuring

HEAD = 64
CONTEXT = 512


class Decoder:
    """A Llama-shaped transformer whose whole state is in fixed tensors, so that a graph can replay its step."""

    def __init__(self, device, width=2048, layers=16, vocabulary=32000):
        self.width, self.heads, self.kv_heads = width, width // HEAD, width // HEAD // 4
        self.parameters = 0
        kind = {"device": device, "dtype": torch.bfloat16}

        def weight(rows, columns, scale=None):
            self.parameters += rows * columns
            return torch.empty(rows, columns, **kind).normal_(std=scale or columns**-0.5)

        self.embedding, self.output = weight(vocabulary, width, 1.0), weight(vocabulary, width)
        self.layers = [
            (
                weight((self.heads + 2 * self.kv_heads) * HEAD, width),
                weight(width, width),
                weight(8 * width, width),
                weight(width, 4 * width),
            )
            for _ in range(layers)
        ]
        self.gain = torch.ones(width, **kind)
        self.cache = torch.zeros(layers, 2, self.kv_heads, CONTEXT, HEAD, **kind)
        places = torch.arange(CONTEXT)
        angles = torch.outer(places.float(), 10000.0 ** -(torch.arange(0, HEAD, 2) / HEAD))
        self.cos = torch.cat([angles.cos(), angles.cos()], 1).to(**kind)
        self.sin = torch.cat([-angles.sin(), angles.sin()], 1).to(**kind)
        self.mask = torch.zeros(CONTEXT, CONTEXT).masked_fill(places > places[:, None], -torch.inf).to(**kind)
        self.token = torch.ones(1, dtype=torch.long, device=device)
        self.position = torch.zeros(1, dtype=torch.long, device=device)

    def reset(self):
        self.token.fill_(1)
        self.position.zero_()
        self.cache.zero_()

    def norm(self, x):
        return F.rms_norm(x, (self.width,), self.gain, 1e-5)

    def step(self):
        at, rotated = self.position, self.heads + self.kv_heads
        cos, sin, mask = (table.index_select(0, at) for table in (self.cos, self.sin, self.mask))
        x = self.embedding.index_select(0, self.token)
        for (qkv, merge, up, down), (keys, values) in zip(self.layers, self.cache, strict=True):
            heads = F.linear(self.norm(x), qkv).view(-1, HEAD)
            qk = torch.addcmul(heads[:rotated] * cos, heads[:rotated].roll(HEAD // 2, 1), sin)
            keys.index_copy_(1, at, qk[self.heads :, None])
            values.index_copy_(1, at, heads[rotated:, None])
            queries = qk[: self.heads].view(self.kv_heads, -1, HEAD)
            scores = torch.add(mask, queries @ keys.mT, alpha=HEAD**-0.5)
            x = x + F.linear((scores.softmax(-1) @ values).view(1, -1), merge)
            gate, signal = F.linear(self.norm(x), up).chunk(2, -1)
            x = x + F.linear(F.silu(gate) * signal, down)
        self.token.copy_(F.linear(self.norm(x), self.output).argmax(-1))
        self.position.add_(1)


def require(holds, what):
    if not holds:
        raise AssertionError(what)


def compare(stream, rounds, steps):
    model = Decoder("cuda")
    for _ in range(3):
        model.step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        model.step()
    landed = torch.zeros(1, dtype=torch.long).pin_memory()
    event = torch.cuda.Event(blocking=True)

    def blocking_event():
        event.record(stream)
        event.synchronize()

    def decode(wait, steps):
        """Returns the tokens, the steps a second, and the cores that the whole process used."""
        model.reset()
        stream.synchronize()
        tokens, began, cpu = [], time.perf_counter(), time.process_time()
        for _ in range(steps):
            graph.replay()
            landed.copy_(model.token, non_blocking=True)
            wait()
            tokens.append(landed.item())  # the one before, if the wait returned early
        elapsed = time.perf_counter() - began
        return tokens, steps / elapsed, (time.process_time() - cpu) / elapsed

    ways = {
        "stream.synchronize()": stream.synchronize,
        "gpuring.synchronize": lambda: gpuring.synchronize(stream),
        "Event(blocking=True)": blocking_event,
    }
    names = list(ways)
    for wait in ways.values():
        decode(wait, 50)
    runs = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % 3 :] + names[: turn % 3]:
            runs[name].append(decode(ways[name], steps))

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {model.parameters / 1e9:.2f}B parameters")
    print(f"medians of {rounds} rounds of {steps} steps\n{'':22}{'ms/step':>8}{'ratio':>8}{'cores':>8}  ratio's range")
    for name, results in runs.items():
        _, rates, cores = zip(*results, strict=True)
        ratios = [rate / spun for rate, (_, spun, _) in zip(rates, runs[names[0]], strict=True)]
        rate, ratio, used = map(statistics.median, (rates, ratios, cores))
        print(f"{name:22}{1e3 / rate:8.3f}{ratio:8.3f}{used:8.3f}  {min(ratios):.3f} to {max(ratios):.3f}")
    expected = runs[names[0]][0][0]
    require(len(set(expected)) >= 8, "the tokens vary too little to show an early return")
    for name, results in runs.items():
        require(all(tokens == expected for tokens, _, _ in results), f"{name} gave other tokens")


def occupy(stream, cycles=100_000_000):
    """Queues a kernel that runs for so many clock cycles: some 50 ms by default."""
    with torch.cuda.stream(stream):
        torch.cuda._sleep(cycles)
    require(not stream.query(), "the work was over before the wait began")


def check_sync(stream, waited_as):
    occupy(stream)
    gpuring.synchronize(waited_as)
    require(stream.query(), f"the wait for {waited_as!r} returned early")


def default_stream():
    stream = torch.cuda.default_stream()
    check_sync(stream, stream)
    check_sync(stream, 0)


def cupy_streams():
    try:
        import cupy
    except ImportError:
        return "skipped, as CuPy is not installed"
    stream = cupy.cuda.Stream(non_blocking=True)
    check_sync(torch.cuda.ExternalStream(stream.ptr), stream)
    check_sync(torch.cuda.default_stream(), cupy.cuda.Stream.null)
    return None


async def awaited(stream):
    await gpuring.synchronize_async(stream)


def asyncio_streams():
    streams = [torch.cuda.Stream() for _ in range(4)]

    async def main():
        for stream in streams:
            occupy(stream)
        await asyncio.gather(*map(awaited, streams))
        require(all(stream.query() for stream in streams), "an await returned early")
        occupy(streams[0])
        cancelled = gpuring.synchronize_async(streams[0])
        require(cancelled.cancel(), "a pending wait could not be cancelled")
        await awaited(streams[0])

    asyncio.run(main())


def capture_with_waits_pending():
    counter, graph = torch.zeros(1, device="cuda").add_(1), torch.cuda.CUDAGraph()
    busy, captured = torch.cuda.Stream(), torch.cuda.Stream()
    gc.collect()  # freeing an earlier graph during the capture would break it
    torch.cuda.synchronize()
    occupy(busy, 2_000_000_000)
    with ThreadPoolExecutor() as pool, torch.cuda.stream(captured):
        waits = [pool.submit(gpuring.synchronize, busy), pool.submit(asyncio.run, awaited(busy))]
        while gpuring.stats().pending_waits < 2 and not any(wait.done() for wait in waits):
            time.sleep(0.001)
        graph.capture_begin(capture_error_mode="global")  # torch.cuda.graph would first wait for the whole device
        try:
            counter.add_(1)
            pending, refused = not any(wait.done() for wait in waits), False
            try:
                gpuring.synchronize(captured)
            except gpuring.CapturingError:
                refused = True
            for wait in waits:  # so their events are queried, to the end, during the capture
                wait.result(timeout=10)
        finally:
            graph.capture_end()
        require(pending, "the waits had ended before the capture began")
        require(refused, "a wait on the capturing stream was accepted")
        graph.replay()
        graph.replay()
        gpuring.synchronize(captured)
        require(counter.item() == 3, "the graph is not what was captured")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--steps", type=int, default=400, help=f"in each round, from 50 to {CONTEXT}")
    parser.add_argument("--plan", default="auto")
    args = parser.parse_args()
    if args.rounds < 1 or not 50 <= args.steps <= CONTEXT:
        parser.error(f"there must be at least one round, of 50 to {CONTEXT} steps")
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU")
    gpuring.configure(plan=args.plan, stall_limit=30)
    torch.manual_seed(0)

    def same_tokens():
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):
            compare(stream, args.rounds, args.steps)

    failed = False
    for check in (same_tokens, default_stream, cupy_streams, asyncio_streams, capture_with_waits_pending):
        try:
            verdict = check() or "ok"
        except Exception:
            traceback.print_exc()
            verdict, failed = "FAILED", True
        print(f"{check.__name__}: {verdict}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
