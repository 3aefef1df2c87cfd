"""Checks `gpuring run` on a real GPU: that programs do what they did, and that hangs, faults and limits are named."""

import argparse
import contextlib
import ctypes
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.error
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from measure import HERE, Copy, compiled, fetch, free_port, started

CASES = [sys.executable, str(HERE / "cases.py")]
PTX = str(HERE / "../../internal/driver/kernels/kernels.ptx")
LIMIT_S = 120
Ended = subprocess.CompletedProcess[str]
gpuring = "gpuring"


def expect(holds: object, message: object) -> None:
    if not holds:
        raise RuntimeError(message)


def run(command: Sequence[str], given: str = "\n") -> Ended:
    return subprocess.run(command, input=given, capture_output=True, text=True, timeout=LIMIT_S, check=False)


def launched(command: Sequence[str], *flags: str, before: Sequence[str] = ()) -> tuple[Ended, Any]:
    """Returns how a command ended under the launcher, and the JSON."""
    with tempfile.NamedTemporaryFile() as file:
        ended = run([*before, gpuring, "run", "-json", file.name, *flags, "--", *command])
        return ended, json.loads(Path(file.name).read_text())


def slept(summary: Any) -> str:
    return f"{summary['slept_s']:.2f} of {summary['waited_s']:.2f} s slept"


def case(name: str, ranks: int = 0) -> list[str]:
    torchrun = f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {free_port()} --nproc-per-node {ranks}"
    return [CASES[0], *(torchrun.split() if ranks else []), CASES[1], name]


def same(command: Callable[[], list[str]], sleepers: int = 1) -> str:
    with ThreadPoolExecutor(1) as pool:
        started_plain = pool.submit(run, command())
        served, summary = launched(command(), "-stall-after", "1m")
        plain = started_plain.result()
    expect(plain.returncode == 0 and plain.stdout, f"it fails without gpuring:\n{plain.stderr}")
    expect(served.returncode == 0 and not summary["faults"] and not summary["stalls"], served.stderr)
    pairs = zip(plain.stdout.splitlines(), served.stdout.splitlines(), strict=True)
    expect(plain.stdout == served.stdout, f"without, and with: {[pair for pair in pairs if pair[0] != pair[1]][:9]}")
    expect(sum(process["slept_s"] > 0 for process in summary["processes"]) >= sleepers, f"too few slept: {summary}")
    lines = len(plain.stdout.splitlines())
    return f"the same {lines} lines; {summary['waits']} waits, {slept(summary)}"


def random_programs() -> str:
    with tempfile.TemporaryDirectory() as folder:
        program = compiled("../testdata/random.c", folder, "-pthread")
        return same(lambda: [program, PTX, "10000"])


def sharer(first: bool, linked: bool) -> str:
    with tempfile.TemporaryDirectory() as folder:
        library, quota = compiled("../testdata/sharer.c", folder, "-shared", "-fPIC"), ["env", "SHARER_QUOTA_MB=64"]
        command = [compiled("../testdata/tenant.c", folder, "-lcuda"), PTX] if linked else case("quota")
        if first:
            ended, summary = launched(command, before=[*quota, f"LD_PRELOAD={library}"])
        else:
            ended, summary = launched([*quota, "sh", "-c", 'LD_PRELOAD=$LD_PRELOAD:$0 exec "$@"', library, *command])
    want = "schedule 0, within the quota 0, beyond it 2, launches seen 5\n" if linked else "allowed\nrefused\n"
    expect(ended.stdout == want and summary["slept_s"] > summary["waited_s"] / 2, ended)
    return f"{ended.stdout!r}; {slept(summary)}"


def names(name: str, guilty: str, dump: bool) -> str:
    """The guilty kernel is among the suspects, and a dump names it alone."""
    with tempfile.TemporaryDirectory() as folder:
        ended, summary = launched(case(name), "-quiet", "-stall-limit", "6s", *(["-dump", folder] if dump else []))
    incidents = summary["stalls"] + summary["faults"]
    expect(len(incidents) == 1 and guilty in json.dumps(incidents[0]["kernels"]) and guilty in ended.stderr, ended)
    expect((ended.returncode == 124) == (name != "illegal"), ended)
    expect(not dump or [guilty in grid["name"] for grid in incidents[0].get("running", [])] == [True], ended)
    return "".join(f"\n    {line}" for line in ended.stderr.splitlines() if line.startswith("gpuring"))


def late_rank() -> str:
    ended, summary = launched(case("late-rank", 2), "-quiet", "-stall-limit", "6s")
    expect([stall["ranks"] for stall in summary["stalls"]] == [{"stuck": [0], "not_waiting": [1], "ended": []}], ended)
    return "".join(f"\n    {line}" for line in ended.stderr.splitlines() if line.startswith("gpuring"))


@contextlib.contextmanager
def watched(name: str, *flags: str) -> Iterator[tuple[Copy, Callable[[], int]]]:
    port = free_port()

    def health() -> int:
        try:
            with fetch(f"http://127.0.0.1:{port}/healthz") as reply:
                return int(reply.status)
        except urllib.error.HTTPError as error:
            return error.code

    with started("gpuring", [gpuring, "run", "-quiet", "-metrics", str(port), *flags, "--", *case(name)]) as copy:
        yield copy, health


def device_assert() -> str:
    with started("plain", case("assert")) as plain, watched("assert") as (served, health):
        expect(plain.line() == served.line(), "the first lines differ")
        before, without, error, after = health(), plain.turn(""), served.turn(""), health()
    expect(without == error and "assert" in error, f"without: {without}with: {error}")
    expect((before, after) == (200, 503), f"/healthz gave {before}, then {after}")
    return f"{error.strip()}; /healthz gave {before}, then {after}"


def stays(health: Callable[[], int], seconds: float) -> float:
    """Returns for how long /healthz stayed good, up to so many seconds."""
    start = time.monotonic()
    while (passed := time.monotonic() - start) < seconds and health() == 200:
        time.sleep(0.05)
    return passed


def locked() -> str:
    driver = ctypes.CDLL("libcuda.so.1")
    with watched("locked", "-stall-after", "2s") as (copy, health), ThreadPoolExecutor(1) as pool:
        pid, arguments = int(copy.line()), ctypes.create_string_buffer(64)
        expect(not driver.cuInit(0) and not driver.cuCheckpointProcessLock(pid, arguments), "it cannot be locked")
        answer = pool.submit(copy.turn, "")
        good, waited = stays(health, 6), not answer.done()
        expect(not driver.cuCheckpointProcessUnlock(pid, arguments) and answer.result(), "it cannot be unlocked")
    expect(waited and good >= 6, f"it waited: {waited}; /healthz was good for {good:.1f} s")
    return "its call waited for 6 s, and /healthz stayed good"


def fault_while_idle() -> str:
    """First beside a neighbour, whose fault it is; then alone."""
    with started("plain", case("fault-while-idle")) as neighbour, watched("idle") as (copy, health):
        expect(neighbour.line() and copy.line() and neighbour.turn(""), "they did not start")
        expect(stays(health, 3) >= 3, "a neighbour's fault was taken for the program's")
    with watched("fault-while-idle") as (copy, health):
        expect(copy.line() and health() == 200 and copy.turn(""), "it was not healthy at first")
        good = stays(health, 5)
    expect(good < 5, "/healthz stayed good")
    return f"a neighbour's fault left /healthz good; its own turned it bad in {good:.1f} s"


def verdicts() -> str:
    """Each program runs alone: once under the launcher, and once under PyTorch's profiler."""
    core, found = ["taskset", "-c", str(max(os.sched_getaffinity(0)))], []
    agrees: dict[str, Callable[[float, float], bool]] = {
        "gpu": lambda kernels, _: kernels > 0.85,
        "cpu": lambda kernels, copies: kernels + copies < 0.5,
        "copies": lambda _, copies: copies > 0.5,
        "cores": lambda kernels, copies: kernels + copies < 0.5,
    }
    with contextlib.ExitStack() as stack:
        copies = {}
        for want in agrees:  # they load together, and wait for a line
            command = [*core, *case("bound-cpu")] if want == "cores" else case(f"bound-{want}")
            served = stack.enter_context(started("gpuring", [gpuring, "run", "-json", "-", "--", *command]))
            copies[want] = served, stack.enter_context(started("plain", command))
        wrong = False
        for want, (served, plain) in copies.items():
            for _ in range(2 if want == "cores" else 0):
                stack.enter_context(started("neighbour", [*core, "sh", "-c", "while :; do :; done"]))
            summary, (kernels, copying) = json.loads(served.turn("")), map(float, plain.turn("profile").split())
            found.append(
                f"{summary['verdict']} (busy {summary['gpu_busy']}; kernels {kernels:.2f}, copies {copying:.2f})"
            )
            wrong |= summary["verdict"] != want or not agrees[want](kernels, copying)
    expect(not wrong, f"for {', '.join(agrees)}: {found}")
    return "; ".join(found)


# The checks of one group run side by side. Those that keep the GPU busy, or need it to themselves, are apart.
GROUPS: list[dict[str, Callable[[], str]]] = [
    {
        **{
            name: partial(same, partial(case, name))
            for name in ("capture", "loaders", "profiler", "reset", "flags", "forks")
        },
        "torchrun": partial(same, partial(case, "gloo", 2), 2),
        "nccl": partial(same, partial(case, "nccl", 1)),
        "assert": device_assert,
        "locked": locked,
        "sharer-first": partial(sharer, True, False),
        "sharer-last": partial(sharer, False, False),
        "sharer-first-linked": partial(sharer, True, True),
        "sharer-last-linked": partial(sharer, False, True),
    },
    {
        **{
            name + "-dump" * dump: partial(names, name, guilty, dump)
            for name, guilty in (("stall", "spin_kernel"), ("graph", "spin_kernel"), ("illegal", "stray_store"))
            for dump in (False, True)
        },
        "late-rank": late_rank,
    },
    {"random": random_programs},
    {"fault-while-idle": fault_while_idle},
    {"verdicts": verdicts},
]


def main() -> None:
    global gpuring
    known = [name for group in GROUPS for name in group]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpuring", default="gpuring", help="the command")
    parser.add_argument("--checks", nargs="+", choices=known, default=known, help="default: all")
    args = parser.parse_args()
    gpuring, futures = args.gpuring, list[Future[str]]()
    for group in GROUPS:
        with ThreadPoolExecutor(len(group)) as pool:
            chosen = {name: pool.submit(check) for name, check in group.items() if name in args.checks}
            for name, future in chosen.items():
                error = future.exception()
                print(f"FAILED {name}: {error}" if error else f"ok {name}: {future.result()}", flush=True)
        futures += chosen.values()
    sys.exit(any(future.exception() for future in futures))


if __name__ == "__main__":
    main()
