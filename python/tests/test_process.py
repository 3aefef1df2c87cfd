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
