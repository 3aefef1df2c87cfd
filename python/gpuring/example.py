"""A first program, which needs no GPU: python -m gpuring.example"""

import asyncio
import time

import gpuring
from gpuring import sim


async def several(streams: list[sim.Stream]) -> None:
    for stream in streams:
        stream.work(0.01)
    await asyncio.gather(*(gpuring.synchronize_async(stream) for stream in streams))


def main() -> None:
    stream = sim.Stream()  # with a GPU: torch.cuda.current_stream()
    steps, began = 200, time.perf_counter()
    for _ in range(steps):
        stream.work(0.002)  # with a GPU: graph.replay()
        gpuring.synchronize(stream, point="decode")
    print(f"{steps} simulated steps of 2 ms took {time.perf_counter() - began:.3f} s on {gpuring.stats('sim').backend}")

    asyncio.run(several([sim.Stream() for _ in range(8)]))
    print("asyncio awaited 8 streams at once")

    stream.work(3600)
    try:
        gpuring.synchronize(stream, timeout=0.01)
    except gpuring.WaitTimeoutError as late:
        print(f"an hour's work: {late}")


if __name__ == "__main__":
    main()
