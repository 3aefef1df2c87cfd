"""Times unmodified programs plain, with the context's blocking flag, and under `gpuring run`.

Several copies of a program are loaded side by side for each way of waiting, and then take turns
in a shuffled order. A host's speed wanders, so each turn is compared with the median turn of its
round. A copy's speed is the median of those ratios, and a way's is the mean of its copies, against
plain's. The standard error comes from resampling both the rounds and the copies. CPU is that of all
of a copy's processes during its turns, the launcher included.
"""

import argparse
import contextlib
import json
import os
import random
import shlex
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

HERE = Path(__file__).resolve().parent
# Programs in one tuple share a process, which saves loading PyTorch again.
PYTHON_PROGRAMS = [
    ("cupy", "gradients"),
    ("training", "encoder", "ahead", "generate", "uploads", "shared-stream", "polling"),
    ("decode",),
    ("jax",),
]
NATIVE_PROGRAMS = ("thrust", "frees", "readbacks", "large-copies", "host-functions", "queries", "steps", "six-threads")
ONLY_BY_NAME = ("polling", "queries", "steps", "six-threads")  # for -polls, and for scarce.py
Way = tuple[str, list[str]]  # a name, and what goes before the program's command
LOAD_LIMIT_S = 300
ports_given: set[int] = set()
fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


@dataclass
class Copy:
    way: str
    process: "subprocess.Popen[str]"
    port: int = 0
    metrics_port: int = 0

    def pids(self) -> list[int]:
        """The processes of the copy, which was started with setsid."""
        found = []
        for entry in Path("/proc").iterdir():
            with contextlib.suppress(ValueError, OSError):
                if os.getsid(int(entry.name)) == self.process.pid:
                    found.append(int(entry.name))
        return found

    def line(self) -> str:
        assert self.process.stdout
        return str(self.process.stdout.readline()) or sys.exit(f"a copy ({self.way}) has ended; see its messages above")

    def turn(self, name: str) -> str:
        print(name, file=self.process.stdin, flush=True)
        return self.line()

    def metrics(self) -> dict[str, float]:
        with fetch(f"http://127.0.0.1:{self.metrics_port}/metrics") as reply:
            lines = [line.rpartition(" ") for line in reply.read().decode().splitlines() if not line.startswith("#")]
        return {name.removeprefix("gpuring_run_"): float(value) for name, _, value in lines}


def cpu_seconds(pids: list[int]) -> float:
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)  # each process's CPU clock


@contextlib.contextmanager
def started(way: str, command: list[str], port: int = 0) -> Iterator[Copy]:
    """METRICS in the command stands for a free port, at which the launcher must count no stall or fault."""
    pipe, metrics_port = subprocess.PIPE, free_port() if "METRICS" in command else 0
    command = [str(metrics_port) if word == "METRICS" else word for word in command]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True) as process:
        copy = Copy(way, process, port, metrics_port)
        try:
            yield copy
            if metrics_port and (alarms := sum(copy.metrics()[name] for name in ("stalls_total", "faults_total"))):
                sys.exit(f"{alarms:.0f} false alarms in {shlex.join(command)}")
        finally:
            for pid in copy.pids():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


def print_rows(name: str, ways: list[str], walls: list[list[float]], cpus: list[list[float]], same: str) -> None:
    usual = [statistics.median(turns) for turns in zip(*walls, strict=True)]
    ratios = [[u / wall for u, wall in zip(usual, own, strict=True)] for own in walls]
    rounds, chance = range(len(usual)), random.Random(1)
    plain = [i for i, way in enumerate(ways) if way == "plain"]

    def speed(copies: Sequence[int], rounds: Sequence[int]) -> float:
        return statistics.fmean(statistics.median(ratios[i][r] for r in rounds) for i in copies)

    def resampled(own: Sequence[int]) -> float:
        some, others, again = (chance.choices(items, k=len(items)) for items in (own, plain, rounds))
        return speed(some, again) / speed(others, again)

    for way in dict.fromkeys(ways):
        own = [i for i, w in enumerate(ways) if w == way]
        each = [speed([i], rounds) / speed(plain, rounds) for i in own]
        error = statistics.stdev(resampled(own) for _ in range(200))
        cores = sum(sum(cpus[i]) for i in own) / sum(sum(walls[i]) for i in own)
        print(
            f"| {name} | {way} | {statistics.mean(each):.3f} ± {error:.3f}"
            f" | {min(each):.3f} to {max(each):.3f} | {cores:.2f}"
            f" | {len(own)} x {len(rounds)} of {1000 * statistics.median(walls[own[0]]):.0f} ms | {same} |",
            flush=True,
        )


def pin(pids: Iterable[int], cpus: Iterable[int]) -> None:
    for task in [task for pid in pids for task in os.listdir(f"/proc/{pid}/task")]:
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(task), cpus)


def take_turns(name: str, copies: list[Copy], turn: Callable[[Copy], str], args: argparse.Namespace) -> None:
    """Prints a row for each way. The first round warms up, and is not counted."""
    pids = [copy.pids() for copy in copies]
    if args.cpus:
        pin([pid for some in pids for pid in some], args.cpus)
    walls: list[list[float]] = [[] for _ in copies]
    cpus: list[list[float]] = [[] for _ in copies]
    results = set()
    order = list(range(len(copies)))
    end = time.monotonic() + dict(args.seconds_of).get(name, args.seconds)
    while len(walls[0]) < 4 or time.monotonic() < end:
        random.shuffle(order)
        for i in order:
            cpu, start = cpu_seconds(pids[i]), time.perf_counter()
            results.add(turn(copies[i]))
            walls[i].append(time.perf_counter() - start)
            cpus[i].append(cpu_seconds(pids[i]) - cpu)

    same = "not compared" if results <= {"", "None\n", "0\n"} else "yes" if len(results) == 1 else "no"
    print_rows(name, [copy.way for copy in copies], [wall[1:] for wall in walls], [cpu[1:] for cpu in cpus], same)
    if args.json:
        with args.json.open("a") as file:
            print(json.dumps({"name": name, "ways": [c.way for c in copies], "wall": walls, "cpu": cpus}), file=file)


def programs(ways: list[Way], args: argparse.Namespace, folder: str) -> None:
    """Loads them all before any takes a turn."""
    with contextlib.ExitStack() as stack:
        copies = {}
        for group in [*PYTHON_PROGRAMS, NATIVE_PROGRAMS]:
            if names := [name for name in group if name in args.programs]:
                python = [sys.executable, str(HERE / "programs.py")]
                command = [*([native(args, folder)] if group is NATIVE_PROGRAMS else python), *names]
                copies[tuple(names)] = [stack.enter_context(started(way, prefix + command)) for way, prefix in ways]
        for copy in [copy for some in copies.values() for copy in some]:
            copy.line()
        for group, some in copies.items():
            for name in group:
                take_turns(name, some, partial(Copy.turn, name=name), args)


def complete(copy: Copy, prompt: int, tokens: int, slot: int = 0) -> str:
    body = {
        "prompt": list(range(1000, 1000 + prompt)),
        "n_predict": tokens,
        "id_slot": slot,
        "temperature": 0,
        "ignore_eos": True,
        "cache_prompt": False,
    }
    request = urllib.request.Request(f"http://127.0.0.1:{copy.port}/completion", json.dumps(body).encode())
    with fetch(request, timeout=LOAD_LIMIT_S) as reply:
        return str(json.load(reply)["content"])


def await_server(copy: Copy) -> None:
    end = time.monotonic() + LOAD_LIMIT_S
    while copy.process.poll() is None and time.monotonic() < end:
        with contextlib.suppress(OSError), fetch(f"http://127.0.0.1:{copy.port}/health"):
            complete(copy, 64, 8)
            return
        time.sleep(0.1)
    sys.exit(f"llama-server ({copy.way}) did not start")


def one_client(copy: Copy) -> str:
    return complete(copy, 64, 96)


def four_clients(copy: Copy) -> str:
    """The batches depend on when each request arrives, and so does the text: none is compared."""
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda slot: complete(copy, 64 * (slot + 1), 24, slot), range(4)))
    return ""


def free_port() -> int:
    """Returns no port twice, since the last may not be taken yet."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = int(listener.getsockname()[1])
    if port in ports_given:
        return free_port()
    ports_given.add(port)
    return port


@contextlib.contextmanager
def servers(model: Path, slots: int, ways: list[Way], args: argparse.Namespace) -> Iterator[list[Copy]]:
    with contextlib.ExitStack() as stack:
        copies = []
        for way, prefix in ways:
            port = free_port()
            flags = f"-ngl 99 -fa on -c {2048 * slots} -np {slots} --cache-ram 0 --log-disable --host 127.0.0.1"
            command = [*prefix, args.llama_server, "-m", str(model), *flags.split(), "--port", str(port)]
            copies.append(stack.enter_context(started(way, command, port)))
        with ThreadPoolExecutor(len(copies)) as pool:
            list(pool.map(await_server, copies))
        yield copies


def compiled(source: str, folder: str, *flags: str) -> str:
    output, compiler = str(Path(folder, Path(source).stem)), "nvcc" if source.endswith(".cu") else "cc"
    subprocess.run([compiler, "-O2", "-o", output, str(HERE / source), *flags, "-ldl"], check=True)
    return output


def native(args: argparse.Namespace, folder: str) -> str:
    return str(args.native or compiled("programs.cu", folder, "-arch=native"))


def common_arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpuring", default="gpuring", help="the command")
    parser.add_argument("--flags", type=shlex.split, default=[], help="more for gpuring run, as in --flags=-polls")
    parser.add_argument("--llama-server", default="llama-server", help="the command")
    parser.add_argument("--model", type=Path, action="append", default=[], help="a GGUF file, for one client")
    parser.add_argument("--native", type=Path, help="programs.cu, if it is compiled already")
    parser.add_argument("--way", nargs=2, action="append", default=[], metavar=("NAME", "PREFIX"), help="one more")
    return parser


def ways_of(args: argparse.Namespace, copies: int, folder: str) -> list[Way]:
    launcher = [args.gpuring, "run", "-quiet", "-metrics", "METRICS", *args.flags, "--"]
    ways = [("plain", []), ("gpuring", launcher), *((name, shlex.split(prefix)) for name, prefix in args.way)]
    return [*ways * copies, ("flag", ["env", "LD_PRELOAD=" + compiled("flag.c", folder, "-shared", "-fPIC")])]


def name_and_seconds(text: str) -> tuple[str, float]:
    name, _, seconds = text.rpartition("=")
    return name, float(seconds)


def main() -> None:
    known = ["overhead", *(name for group in [*PYTHON_PROGRAMS, NATIVE_PROGRAMS] for name in group)]
    usual = [name for name in known if name not in ONLY_BY_NAME]
    parser = common_arguments(__doc__)
    parser.add_argument("--programs", nargs="*", choices=known, default=usual, help=f"default: all but {ONLY_BY_NAME}")
    parser.add_argument("--busy-model", type=Path, action="append", default=[], help="as --model, and then for four")
    parser.add_argument("--copies", type=int, default=3, help="of plain and of gpuring; the flag has one")
    parser.add_argument("--seconds", type=float, default=20, help="of turns, for each program")
    parser.add_argument("--seconds-of", type=name_and_seconds, nargs="+", default=[], metavar="ROW=SECONDS")
    parser.add_argument("--cpus", type=int, nargs="+", help="keep every copy on these for its turns")
    parser.add_argument("--json", type=Path, help="a file to which every turn's times are added")
    args = parser.parse_args()
    if args.copies < 1:
        parser.error("--copies must be at least 1")

    with tempfile.TemporaryDirectory() as folder:
        if "overhead" in args.programs:
            subprocess.run([args.gpuring, "run", "-quiet", "--", compiled("overhead.c", folder)], check=True)
        ways = ways_of(args, args.copies, folder)
        print("\n| program | way | speed | its copies | cores | turns | same results |\n|---|---|---|---|---|---|---|")
        programs(ways, args, folder)
        for model in args.model + args.busy_model:
            with servers(model, 4 if model in args.busy_model else 1, ways, args) as copies:
                take_turns(f"llama-server, {model.stem}", copies, one_client, args)
                if model in args.busy_model:
                    take_turns(f"llama-server, {model.stem}, four clients", copies, four_clients, args)


if __name__ == "__main__":
    main()
