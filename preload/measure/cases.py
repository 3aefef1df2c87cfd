"""The programs that check.py runs with and without gpuring: `cases.py NAME` prints what it computed."""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable
from functools import partial

import torch

CYCLES_PER_MS = 1_700_000


def busy(ms: int) -> None:
    torch.cuda._sleep(ms * CYCLES_PER_MS)


def load_runtime() -> ctypes.CDLL:
    return ctypes.CDLL(f"libcudart.so.{str(torch.version.cuda).split('.')[0]}")


def capture() -> None:
    """Each kind of wait begins before another thread's global capture, and ends during it."""
    x = torch.arange(4.0, device="cuda")
    waited, captured = torch.cuda.Stream(), torch.cuda.Stream()
    event, runtime = torch.cuda.Event(), load_runtime()
    (x * 2).cpu()

    def wait_for_event() -> None:
        event.record()
        event.synchronize()

    def copy_back() -> object:  # .cpu() would wait a second time, which the capture forbids
        host, to_host = (ctypes.c_float * 4)(), 2
        source, size, stream = ctypes.c_void_p(x.data_ptr()), ctypes.c_size_t(16), ctypes.c_void_p(waited.cuda_stream)
        return runtime.cudaMemcpyAsync(host, source, size, to_host, stream), list(host)

    for wait in (waited.synchronize, wait_for_event, copy_back):
        queued = threading.Event()

        def waiter(wait: Callable[[], object] = wait, queued: threading.Event = queued) -> None:
            with torch.cuda.stream(waited):
                busy(1000)
                queued.set()
                print(wait())

        thread = threading.Thread(target=waiter)
        thread.start()
        queued.wait()
        time.sleep(0.3)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(captured):
            graph.capture_begin()
            y = x * 2
            thread.join()
            graph.capture_end()
        graph.replay()
        print(y.tolist())


def loaders() -> None:
    """Workers are forked after CUDA has started, once for each epoch."""
    torch.manual_seed(1)
    weights = torch.randn(64, 64, device="cuda")
    data = torch.utils.data.TensorDataset(torch.randn(256, 64))
    loader = torch.utils.data.DataLoader(data, 32, num_workers=3, pin_memory=True, multiprocessing_context="fork")
    for _ in range(2):
        for (batch,) in loader:
            busy(5)
            print((batch.cuda(non_blocking=True) @ weights).sum().item())


def all_reduce(backend: str) -> None:
    torch.distributed.init_process_group(backend)
    x = torch.full((1024,), 1.0 + torch.distributed.get_rank(), device="cuda")
    for _ in range(8):
        busy(5)
        torch.distributed.all_reduce(x)
        total = x.sum().item()
    if torch.distributed.get_rank() == 0:
        print(total)
    torch.distributed.destroy_process_group()


def profiler() -> None:
    x = torch.ones(1024, device="cuda")
    (x + 1).sum().item()
    with torch.profiler.profile() as profile:
        for _ in range(5):
            busy(5)
            (x + 1).sum().item()
        torch.cuda.synchronize()
    shown = ("cudaLaunchKernel", "cudaStreamSynchronize", "cudaMemcpyAsync")
    for event in sorted(profile.key_averages(), key=lambda event: str(event.key)):
        if event.key in shown or event.device_type == torch.autograd.DeviceType.CUDA:
            print(event.count, event.key)


def reset() -> None:
    """Waits go on after cudaDeviceReset has taken every event with it."""
    runtime = load_runtime()
    memory, size = ctypes.c_void_p(), ctypes.c_size_t(1 << 28)
    for _ in range(3):
        print(runtime.cudaMalloc(ctypes.byref(memory), size))
        for wait in (partial(runtime.cudaStreamSynchronize, None), runtime.cudaDeviceSynchronize):
            print({runtime.cudaMemsetAsync(memory, 1, size, None) for _ in range(200)}, wait())
        print(runtime.cudaGetLastError(), runtime.cudaDeviceReset())


def device_assert() -> None:
    """Stays until standard input ends, so that its health can be asked."""
    x, index = torch.zeros(4, device="cuda"), torch.tensor([1, 9], device="cuda")
    x[index[:1]].sum().item()
    print("healthy", flush=True)
    sys.stdin.readline()
    try:
        busy(50)
        x[index].sum().item()
    except RuntimeError as error:
        print(str(error).splitlines()[0], flush=True)
    sys.stdin.read()
    os._exit(0)


def stall() -> None:
    busy(20000)
    torch.cuda.current_stream().synchronize()
    print("the kernel ended")


CASES: dict[str, Callable[[], None]] = {
    "capture": capture,
    "loaders": loaders,
    "gloo": lambda: all_reduce("gloo"),
    "nccl": lambda: all_reduce("nccl"),
    "profiler": profiler,
    "reset": reset,
    "assert": device_assert,
    "stall": stall,
}

if __name__ == "__main__":
    CASES[sys.argv[1]]()
