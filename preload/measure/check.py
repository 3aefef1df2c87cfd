"""Checks on a real GPU that PyTorch programs give the same results under `gpuring run` as without it."""

import argparse
import json
import subprocess
import sys
import tempfile
import urllib.error
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from measure import HERE, fetch, free_port, started

CASES = str(HERE / "cases.py")
LIMIT_S = 180


def expect(holds: bool, message: str) -> None:
    if not holds:
        raise RuntimeError(message)


def run(command: list[str]) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(command, capture_output=True, text=True, timeout=LIMIT_S, check=False)


def same(gpuring: str, case: str, ranks: int = 0) -> str:
    def command() -> list[str]:
        torchrun = f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {free_port()} --nproc-per-node"
        return [sys.executable, *([*torchrun.split(), str(ranks)] if ranks else []), CASES, case]

    with tempfile.NamedTemporaryFile() as file, ThreadPoolExecutor(2) as pool:
        plain, served = pool.map(run, [command(), [gpuring, "run", "-json", file.name, "--", *command()]])
        expect(plain.returncode == 0 and bool(plain.stdout), f"it fails without gpuring:\n{plain.stderr}")
        expect(served.returncode == 0, served.stderr)
        expect(plain.stdout == served.stdout, f"without:\n{plain.stdout}with:\n{served.stdout}")
        summary = json.loads(Path(file.name).read_text())
    sleepers = sum(process["slept_s"] > 0 for process in summary["processes"])
    expect(sleepers >= max(ranks, 1), f"too few processes slept: {summary}")
    return f"the same output; {summary['waits']} waits, {summary['slept_s']:.2f} of {summary['waited_s']:.2f} s slept"


def health(port: int) -> int:
    try:
        with fetch(f"http://127.0.0.1:{port}/healthz") as reply:
            return int(reply.status)
    except urllib.error.HTTPError as error:
        return error.code


def device_assert(gpuring: str) -> str:
    port, command = free_port(), [sys.executable, CASES, "assert"]
    launcher = [gpuring, "run", "-quiet", "-metrics", f"127.0.0.1:{port}", "--"]
    with started("plain", command) as plain, started("gpuring", launcher + command) as served:
        expect(plain.line() == served.line(), "the first lines differ")
        before = health(port)
        for copy in (plain, served):
            print(file=copy.process.stdin, flush=True)
        without, error = plain.line(), served.line()
        after = health(port)
    expect(without == error and "assert" in error, f"without: {without}with: {error}")
    expect(before == 200 and after >= 500, f"/healthz gave {before}, then {after}")
    return f"{error.strip()}; /healthz gave {before}, then {after}"


def stall(gpuring: str) -> str:
    ended = run([gpuring, "run", "-quiet", "-stall-limit", "4s", "--", sys.executable, CASES, "stall"])
    named = "cuStreamSynchronize" in ended.stderr
    expect(ended.returncode == 124 and not ended.stdout and named, f"status {ended.returncode}: {ended.stderr}")
    return ended.stderr.strip().splitlines()[-1]


def main() -> None:
    checks: dict[str, Callable[[str], str]] = {
        **{case: partial(same, case=case) for case in ("capture", "loaders", "profiler", "reset")},
        "torchrun": partial(same, case="gloo", ranks=2),
        "nccl": partial(same, case="nccl", ranks=1),
        "assert": device_assert,
        "stall": stall,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpuring", default="gpuring", help="the command")
    parser.add_argument("--checks", nargs="+", choices=list(checks), default=list(checks), help="default: all")
    args = parser.parse_args()
    with ThreadPoolExecutor(len(checks)) as pool:
        futures = {name: pool.submit(checks[name], args.gpuring) for name in args.checks}
        for name, future in futures.items():
            error = future.exception()
            print(f"FAILED {name}: {error}" if error else f"ok {name}: {future.result()}", flush=True)
    sys.exit(any(future.exception() for future in futures.values()))


if __name__ == "__main__":
    main()
