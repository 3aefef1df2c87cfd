import os
import subprocess
import sys

import pytest
from conftest import ROOT, child


def test_ctrl_c():
    assert "interrupted 0" in child("""
        import os, signal, threading, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        stream = sim.Stream()
        stream.work(3600)
        def interrupt():
            while not gpuring.stats("sim").pending_waits:
                time.sleep(0.001)
            os.kill(os.getpid(), signal.SIGINT)
        threading.Thread(target=interrupt).start()
        try:
            gpuring.synchronize(stream)
        except KeyboardInterrupt:
            gpuring.synchronize(sim.Stream())
            print("interrupted", gpuring.stats("sim").pending_waits)
    """)


def test_fork_works_before_first_use_and_is_refused_after():
    assert (
        child("""
        import asyncio, os, sys
        async def wait():
            await gpuring.synchronize_async(0)
        def in_fork():
            if os.fork() == 0:
                for use in (lambda: gpuring.synchronize(0), gpuring.health, lambda: asyncio.run(wait()), sim.Stream):
                    try:
                        use()
                        print("ok")
                    except gpuring.ForkedError as error:
                        print("refused" if "after the fork" in str(error) else error)
                sys.exit()
            assert os.wait()[1] == 0
        in_fork()
        gpuring.synchronize(0)
        in_fork()
        gpuring.synchronize(0)
    """).split()
        == ["ok"] * 4 + ["refused"] * 4
    )


def test_exit_with_waits_pending():
    assert "leaving" in child("""
        import asyncio, threading, time
        stream = sim.Stream()
        stream.work(3600)
        async def wait():
            await gpuring.synchronize_async(stream)
        threading.Thread(target=gpuring.synchronize, args=(stream,), daemon=True).start()
        threading.Thread(target=asyncio.run, args=(wait(),), daemon=True).start()
        while gpuring.stats("sim").pending_waits < 2:
            time.sleep(0.001)
        print("leaving")
    """)


@pytest.mark.parametrize(("variable", "says"), [("LIBRARY", "cannot load libgpuring"), ("CUDA_LIBRARY", "no GPU")])
def test_a_missing_library_is_an_error_and_never_the_simulator(variable, says):
    source = """
        try:
            gpuring.synchronize(0)
        except gpuring.Error as error:
            print(error)
    """
    said = child(source, GPURING_HIP_LIBRARY="/no/such.so", **{f"GPURING_{variable}": "/no/such.so"})
    assert says in said
    assert "/no/such.so" in said


def test_the_wheel_runs_its_example_in_a_fresh_environment(tmp_path):
    (wheel,) = (ROOT / "build/wheel").glob("gpuring-*-py3-none-*linux*.whl")
    env = {name: value for name, value in os.environ.items() if not name.startswith(("GPURING", "PYTHON", "LD_"))}

    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True, timeout=80)

    python = tmp_path / "env/bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-index", "--disable-pip-version-check", wheel)
    said = run(python, "-m", "gpuring.example")
    assert all(part in said for part in ("200 simulated steps", "8 streams", "timed out"))
    assert len(list(tmp_path.glob("env/lib/*/site-packages/gpuring/py.typed"))) >= 1


def test_the_descriptor_limit_stays():
    assert "1024" in child("""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        gpuring.synchronize(sim.Stream())
        print(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    """)


def test_a_warning_to_a_closed_pipe_is_lost():
    assert "stalls 1" in child("""
        import os
        gpuring.configure(stall_after=0.01, stall_limit=0.2)
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer, 2)
        stream = sim.Stream()
        stream.work(3600)
        try:
            gpuring.synchronize(stream)
        except gpuring.DeviceLostError:
            print("stalls", gpuring.stats("sim").stalls)
    """)


ENGINE = """
        import sys, time
        sys.path.append("tests")
        from conftest import Engine, until
        engine = Engine()
        stream = engine.stream()
        for raw in (0, stream.cuda_stream):
            engine.work(raw, 0.01)
            gpuring.synchronize(raw)
"""


def test_health_finds_a_fault_that_no_wait_has_met():
    source = """
        assert gpuring.health(0) is None
        engine.cuda.standin_fault(0, 700, 0)
        until(lambda: gpuring.health(0))
        print(repr(gpuring.health(0)))
    """
    assert "DeviceLostError" in child(ENGINE + source)


@pytest.mark.parametrize("goes_on", [False, True])
def test_a_device_reset(goes_on):
    source = f"""
        assert engine.cuda.cuDevicePrimaryCtxReset_v2(0) == 0
        if {goes_on}:
            engine = Engine()
            engine.work(0, 0.2)
            try:
                gpuring.synchronize(0)
                sys.exit("a wait on the old device succeeded")
            except gpuring.DeviceLostError as error:
                assert "reset" in str(error), error
            gpuring.close()
            gpuring.synchronize(0)
            assert not engine.running(0)
        gpuring.close()
        print(engine.violations(), end="")
    """
    assert child(ENGINE + source) == ""
