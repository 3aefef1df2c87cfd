"""A CUDA program on the stand-in that runs each line of its input, and prints the result of an expression or "ok"."""

import ctypes
import os
import sys
from ctypes import byref, c_size_t, c_uint64, c_void_p

cu = ctypes.CDLL("libcuda.so.1")
HOUR = 3600


def new(make, *arguments):
    made = c_void_p()
    assert make(byref(made), *arguments) == 0
    return made


def start(device=0):
    global module, gates
    assert cu.cuInit(0) == 0
    cu.cuCtxSetCurrent(new(cu.cuDevicePrimaryCtxRetain, device))
    module = new(cu.cuModuleLoadData, b"any image")
    gates = ctypes.cast(new(cu.cuMemHostAlloc, c_size_t(8), 0), ctypes.POINTER(c_uint64))
    gates[0] = 0


def launch(name, *values, stream=None):
    words = [c_uint64(int(value)) for value in (*values, 0, 0, 0, 0)]
    kernel = new(cu.cuModuleGetFunction, module, name)
    parameters = (c_void_p * len(words))(*map(ctypes.addressof, words))
    assert cu.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, parameters, None) == 0


def work(seconds=0):
    launch(b"busy", seconds * 1e9)


def gate(stream=None):
    launch(b"gate", ctypes.addressof(gates.contents), HOUR * 1e9, stream=stream)


def gate_in_graph():
    stream, graph = new(cu.cuStreamCreate, 0), c_void_p()
    cu.cuStreamBeginCapture_v2(stream, 0)
    launch(b"count", stream=stream)
    gate(stream)
    cu.cuStreamEndCapture(stream, byref(graph))
    assert cu.cuGraphLaunch(new(cu.cuGraphInstantiateWithFlags, graph, c_uint64(0)), stream) == 0


def sync():
    return cu.cuStreamSynchronize(None)


def worker(code, **variables):
    """Runs code in a process of its own, to its end."""
    return os.spawnve(os.P_WAIT, sys.executable, [sys.executable, __file__, code], os.environ | variables)


if len(sys.argv) > 1:
    exec(sys.argv[1])
    sys.exit()
print(os.getpid(), flush=True)
for line in sys.stdin:
    try:
        code = compile(line, "input", "eval")
    except SyntaxError:
        code = compile(line, "input", "exec")
    result = eval(code)
    print("ok" if result is None else result, flush=True)
