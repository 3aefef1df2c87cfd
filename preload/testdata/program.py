"""A Python program that knows nothing of gpuring: `program.py MODE`, on the stand-ins."""

import ctypes
import multiprocessing
import os
import sys
import threading
from ctypes import byref, c_size_t, c_uint64, c_void_p

WORK_NS = 20_000_000


def compute(seed):
    """Returns what a kernel stored, read back into pageable memory."""
    cuda = ctypes.CDLL("libcuda.so.1")
    context, module, busy, memory, result = c_void_p(), c_void_p(), c_void_p(), c_uint64(), c_uint64()
    statuses = [
        cuda.cuInit(0),
        cuda.cuDevicePrimaryCtxRetain(byref(context), 0),
        cuda.cuCtxSetCurrent(context),
        cuda.cuModuleLoadData(byref(module), b"any image"),
        cuda.cuModuleGetFunction(byref(busy), module, b"busy"),
        cuda.cuMemAlloc_v2(byref(memory), c_size_t(8)),
    ]
    arguments = (c_uint64(WORK_NS), memory, c_uint64(seed))
    params = (c_void_p * 3)(*map(ctypes.addressof, arguments))
    for wait in (cuda.cuCtxSynchronize, lambda: cuda.cuStreamSynchronize_ptsz(None), lambda: 0) * 3:
        statuses += [cuda.cuLaunchKernel_ptsz(busy, 1, 1, 1, 1, 1, 1, 0, None, params, None), wait()]
    statuses.append(cuda.cuMemcpyDtoH_v2_ptds(byref(result), memory, c_size_t(8)))
    assert not any(statuses), statuses
    return result.value


def work():
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
        print(pool.map(compute, [1, 2], chunksize=1))
    results = {}
    threads = [threading.Thread(target=lambda n=n: results.update({n: compute(n)})) for n in (3, 4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    print(results[3], results[4])


def idle():
    """What a program with no GPU can notice."""
    print(hasattr(ctypes.CDLL(None), "cuLaunchKernel"), hasattr(ctypes.CDLL(None), "cuserid"))
    print(len(os.listdir("/proc/self/task")), sorted(os.listdir("/proc/self/fd")))
    with open("/proc/self/status") as status:
        print([line for line in status if line.startswith(("SigCgt", "SigIgn", "SigBlk"))])


def hip():
    library = ctypes.CDLL("libamdhip64.so.7")
    print(library.hipInit(0), library.hipStreamSynchronize(None))


{"work": work, "idle": idle, "hip": hip}[sys.argv[1]]()
