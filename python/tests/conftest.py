"""`make test-python` builds the library, the wheel and the stand-in driver that these tests use."""

import asyncio
import contextlib
import ctypes
import os
import subprocess
import sys
import textwrap
import time
from ctypes import byref, c_uint64, c_void_p
from pathlib import Path
from types import SimpleNamespace

import pytest

import gpuring
from gpuring import sim

ROOT = Path(__file__).resolve().parents[2]
STANDIN = ROOT / "build/standin/libcuda.so.1"
HOUR = 3600

os.environ.setdefault("GPURING_LIBRARY", str(ROOT / "build/lib/libgpuring.so"))
os.environ["GPURING_CUDA_LIBRARY"] = str(STANDIN)


def pytest_addoption(parser):
    parser.addoption("--interruptions", type=int, default=3000, help="how many waits time out or are cancelled")


async def awaited(*stream, **options):
    await gpuring.synchronize_async(*stream, **options)


@pytest.fixture(params=["blocking", "timeout", "asyncio"])
def wait(request):
    return {
        "blocking": gpuring.synchronize,
        "timeout": lambda *stream: gpuring.synchronize(*stream, timeout=HOUR),
        "asyncio": lambda *stream: asyncio.run(awaited(*stream)),
    }[request.param]


def until(holds):
    deadline = time.monotonic() + 30
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def leave_a_mark(stream):
    """Times out on a busy stream of the stand-in, and returns once the library has no call on it left to make."""
    before = gpuring.stats(0).pending_marks
    with pytest.raises(gpuring.WaitTimeoutError):
        gpuring.synchronize(stream, timeout=0)
    until(lambda: gpuring.stats(0).pending_marks > before)


class Wrapper(SimpleNamespace):
    """Unlike its base, it can be referred to weakly."""


def child(source, **env):
    """Runs a program that must end well and warn of nothing, and returns what it printed."""
    source = "import gpuring\nfrom gpuring import sim\ngpuring.configure(quiet=True)\n" + textwrap.dedent(source)
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", source]
    done = subprocess.run(command, cwd=ROOT / "python", env=os.environ | env, capture_output=True, timeout=60)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    return done.stdout.decode()


class Engine:
    """Plays PyTorch on one device of the stand-in, or with a context of its own, PyCUDA."""

    def __init__(self, ordinal=0, own_context=False):
        self.cuda, self.ordinal = ctypes.CDLL(str(STANDIN)), ordinal
        self.context, self.module = c_void_p(), c_void_p()
        assert self.cuda.cuInit(0) == 0
        if own_context:
            assert self.cuda.cuCtxCreate_v2(byref(self.context), 0, ordinal) == 0
        else:
            assert self.cuda.cuDevicePrimaryCtxRetain(byref(self.context), ordinal) == 0
        self.call("cuModuleLoadData", byref(self.module), b"any image")

    def status(self, name, *arguments):
        assert self.cuda.cuCtxSetCurrent(self.context) == 0
        return getattr(self.cuda, name)(*arguments)

    def call(self, name, *arguments):
        assert self.status(name, *arguments) == 0

    def running(self, raw):
        return self.status("cuStreamQuery", c_void_p(raw)) == 600

    def event(self, after=None):
        """Returns a raw event, recorded on a raw stream if one is given."""
        raw = c_void_p()
        self.call("cuEventCreate", byref(raw), 2)
        if after is not None:
            self.call("cuEventRecord", raw, c_void_p(after))
        return raw.value

    @contextlib.contextmanager
    def holding_up(self, *symbols):
        """Blocks those calls, as the driver does beside another thread's free."""
        for symbol in symbols:
            self.cuda.standin_hang(symbol.encode(), 1)
        try:
            yield
        finally:
            for symbol in symbols:
                self.cuda.standin_hang(symbol.encode(), 0)

    def launch(self, raw, name, *arguments):
        kernel, values = c_void_p(), [c_uint64(argument) for argument in arguments]
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        self.call("cuModuleGetFunction", byref(kernel), self.module, name)
        self.call("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, c_void_p(raw), pointers, None)

    def work(self, raw, seconds):
        self.launch(raw, b"busy", int(seconds * 1e9), 0, 0)

    def gate(self, stream):
        """Queues work that lasts until the function that it returns is called."""
        word = c_void_p()
        self.call("cuMemHostAlloc", byref(word), ctypes.c_size_t(8), 2)
        ctypes.memset(word, 0, 8)
        self.launch(stream.cuda_stream, b"gate", word.value, HOUR * 10**9)
        return lambda: ctypes.memset(word, 1, 1)

    def stream(self, blocking=False):
        raw = c_void_p()
        self.call("cuStreamCreate", byref(raw), int(not blocking))
        return SimpleNamespace(
            cuda_stream=raw.value, device_index=self.ordinal, work=lambda seconds: self.work(raw.value, seconds)
        )

    def events(self):
        counts = (ctypes.c_int * 7)()
        self.cuda.standin_live(counts)
        return counts[1]

    def violations(self):
        text = ctypes.create_string_buffer(4096)
        self.cuda.standin_violations(text, ctypes.c_size_t(len(text)))
        return text.value.decode()


@pytest.fixture(autouse=True)
def fresh():
    gpuring.configure(quiet=True)
    yield
    gpuring.close()
    cuda = ctypes.CDLL(str(STANDIN))
    assert cuda.cuInit(0) == cuda.cuCtxSetCurrent(None) == 0
    assert cuda.cuDevicePrimaryCtxReset_v2(0) == cuda.cuDevicePrimaryCtxReset_v2(1) == 0  # ends endless work


@pytest.fixture
def engine():
    engine = Engine()
    yield engine
    gpuring.close()
    assert engine.violations() == ""


@pytest.fixture(params=["sim", "cuda"])
def gpu(request):
    """A device's name, and a way to make its streams."""
    make = sim.Stream if request.param == "sim" else request.getfixturevalue("engine").stream
    return SimpleNamespace(name=f"{request.param}:0", stream=make)
