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
ENDLESS_MS = 20_000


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
    """Waits go on after cudaDeviceReset."""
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


def flags() -> None:
    """The runtime reads back the flags that it set, before and after a context is made, and after a reset."""
    runtime, found = load_runtime(), ctypes.c_uint()
    for schedule in (None, 1, 4, 2, None, 0):
        statuses = [] if schedule is None else [runtime.cudaSetDeviceFlags(schedule)]
        for step in (lambda: 0, lambda: runtime.cudaFree(None), runtime.cudaDeviceReset):
            statuses += [step(), runtime.cudaGetDeviceFlags(ctypes.byref(found)), found.value]
        print(statuses)
    busy(50)
    torch.cuda.synchronize()


def quota() -> None:
    """Runs under a sharer that allows 64 MiB."""
    kept = []
    for _ in range(2):
        try:
            kept.append(torch.zeros(40 << 20, dtype=torch.uint8, device="cuda"))
            print("allowed")
        except torch.OutOfMemoryError:
            print("refused")
        busy(100)
        torch.cuda.synchronize()


def step(x: torch.Tensor, ms: int) -> torch.Tensor:
    """The kernel that runs long, among others, is spin_kernel."""
    y = torch.sin(x)
    busy(ms)
    return torch.cos(y).sum()


def warm() -> torch.Tensor:
    x = torch.ones(1024, device="cuda")
    step(x, 0).item()
    return x


def stall() -> None:
    step(warm(), ENDLESS_MS).item()


def stall_in_graph() -> None:
    x, graph = warm(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = step(x, ENDLESS_MS)
    graph.replay()
    y.item()


def launch_illegal_store() -> None:
    import cupy

    source = "__global__ void stray_store(long address) { *(int *)address = 1; }"
    kernel = cupy.RawModule(code=source, name_expressions=["stray_store"]).get_function("stray_store")
    print("ready", flush=True)
    sys.stdin.readline()
    kernel((3,), (32,), (8,))


def illegal_address() -> None:
    x = warm()
    launch_illegal_store()
    step(x, 0).item()


def fault_while_idle() -> None:
    warm()
    launch_illegal_store()
    print("launched", flush=True)
    sys.stdin.read()
    os._exit(0)


def idle() -> None:
    """Its last launch is never waited for, so only a neighbour's presence clears it of that one's fault."""
    step(warm(), 0)
    print("ready", flush=True)
    sys.stdin.read()


def late_rank() -> None:
    """Two ranks cannot share a GPU under NCCL, so a bounded kernel stands for the collective that rank 0 enters."""
    x = warm()
    torch.distributed.init_process_group("gloo")
    torch.distributed.barrier()
    if torch.distributed.get_rank() == 1:
        time.sleep(ENDLESS_MS / 1000)
    step(x, ENDLESS_MS).item()


def locked() -> None:
    """Makes a call for each line of input."""
    x = warm()
    print(os.getpid(), flush=True)
    for _ in sys.stdin:
        print(step(x, 1).item(), flush=True)


def forked_workers() -> None:
    """As vLLM does: asks for the devices, forks workers, of which one hides the GPU, and runs out of memory."""
    torch.cuda.device_count()
    for visible in (None, "", "-1", None):
        if not os.fork():
            if visible is not None:
                os.environ["CUDA_VISIBLE_DEVICES"] = visible
            print(ctypes.CDLL("libcuda.so.1").cuInit(0))
            if visible is None:
                print(
                    step(warm(), 50).item(),
                    load_runtime().cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(1 << 44)),
                )
            sys.stdout.flush()
            os._exit(0)
        os.wait()


def bound(by: str) -> None:
    """Works for a few seconds at a line of input. At "profile" it prints its kernels' and copies' shares."""
    profiled = sys.stdin.readline().strip() == "profile"
    torch.manual_seed(1)
    width, rows, lasts = {"gpu": (4096, 65536, 8), "cpu": (64, 8, 3), "copies": (1024, 65536, 4)}[by]
    with torch.device("cuda"):
        model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(4))).half()
    batch = torch.zeros(rows, width, dtype=torch.half, device="cpu" if by == "copies" else "cuda")

    def work(seconds: float) -> float:
        start = time.perf_counter()
        while time.perf_counter() - start < seconds:
            with torch.inference_mode():
                model(batch.cuda())[0, 0].item()
        return time.perf_counter() - start

    work(0.01 if profiled else lasts)
    if profiled:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            microseconds = 1e6 * work(0.2)
        events = [event for event in profile.key_averages() if event.device_type == torch.autograd.DeviceType.CUDA]
        copies = sum(event.device_time_total for event in events if "Pageable" in event.key)
        kernels = sum(event.device_time_total for event in events if "Memcpy" not in event.key)
        print(kernels / microseconds, copies / microseconds)


CASES: dict[str, Callable[[], None]] = {
    "capture": capture,
    "loaders": loaders,
    "gloo": partial(all_reduce, "gloo"),
    "nccl": partial(all_reduce, "nccl"),
    "profiler": profiler,
    "reset": reset,
    "flags": flags,
    "quota": quota,
    "forks": forked_workers,
    "assert": device_assert,
    "stall": stall,
    "graph": stall_in_graph,
    "illegal": illegal_address,
    "fault-while-idle": fault_while_idle,
    "idle": idle,
    "late-rank": late_rank,
    "locked": locked,
    **{f"bound-{by}": partial(bound, by) for by in ("gpu", "cpu", "copies")},
}

if __name__ == "__main__":
    CASES[sys.argv[1]]()
