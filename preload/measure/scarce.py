"""Times programs where cores are scarce: plain, with the context's blocking flag, and under `gpuring run`.

One copy is loaded for each way of waiting, and they take turns in each setting. Speed is the median
turn against the plain copy's with cores to spare. A setting confines all of a copy's processes, the
launcher too. Neighbours are processes that spin on the same cores; their column is the cores that
they got together during the copy's turns. The quota needs root, and the cgroup v2 CPU controller.
"""

import argparse
import contextlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from measure import Copy, common_arguments, complete, cpu_seconds, native, pin, servers, started, ways_of

ALL_CORES = sorted(os.sched_getaffinity(0))
CGROUPS = Path("/sys/fs/cgroup")
Setting = contextlib.AbstractContextManager[list[int]]  # gives the neighbours' pids


@contextlib.contextmanager
def quota(pids: list[list[int]]) -> Iterator[list[int]]:
    """Half a core for each copy, in Kubernetes's period of 100 ms."""
    home = CGROUPS / Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip()
    if not (CGROUPS / "cgroup.controllers").exists():
        sys.exit(f"the quota needs cgroup v2 at {CGROUPS}: leave it out with --settings")
    if "cpu" not in (CGROUPS / "cgroup.subtree_control").read_text().split():
        (CGROUPS / "cgroup.subtree_control").write_text("+cpu")
    groups = [CGROUPS / f"gpuring-scarce-{os.getpid()}-{n}" for n in range(len(pids))]
    try:
        for group, some in zip(groups, pids, strict=True):
            group.mkdir()
            (group / "cpu.max").write_text("50000 100000")
            for pid in some:
                (group / "cgroup.procs").write_text(str(pid))
        yield []
    finally:
        for group in filter(Path.exists, groups):
            for member in (group / "cgroup.procs").read_text().split():
                (home / "cgroup.procs").write_text(member)
            group.rmdir()


@contextlib.contextmanager
def crowded(cores: int, busy: int, pids: list[list[int]]) -> Iterator[list[int]]:
    """Each neighbour has a session of its own, as each copy does, in case the kernel shares by session."""
    own, chosen = [pid for some in pids for pid in some], ALL_CORES[-cores:]
    neighbours = [subprocess.Popen(["sh", "-c", "while :; do :; done"], start_new_session=True) for _ in range(busy)]
    try:
        pin(own + [neighbour.pid for neighbour in neighbours], chosen)
        pin([os.getpid()], ALL_CORES[:-cores] or ALL_CORES)
        yield [neighbour.pid for neighbour in neighbours]
    finally:
        for neighbour in neighbours:
            neighbour.kill()
            neighbour.wait()
        pin([*own, os.getpid()], ALL_CORES)


SETTINGS: dict[str, Callable[[list[list[int]]], Setting]] = {
    "cores to spare": lambda _: contextlib.nullcontext([]),
    "a quota of half a core": quota,
    "1 core, 1 busy": partial(crowded, 1, 1),
    "1 core, 3 busy": partial(crowded, 1, 3),
    "4 cores, 8 busy": partial(crowded, 4, 8),
}


def compare(name: str, copies: list[Copy], turn: Callable[[Copy], str], args: argparse.Namespace) -> None:
    pids, free = [copy.pids() for copy in copies], 0.0
    for copy in copies:
        turn(copy)
    for where in ["cores to spare", *args.settings]:
        turns: list[list[tuple[float, float, float]]] = [[] for _ in copies]
        with SETTINGS[where](pids) as neighbours:
            for _ in range(args.rounds):
                for i in random.sample(range(len(copies)), len(copies)):
                    own, others, start = cpu_seconds(pids[i]), cpu_seconds(neighbours), time.perf_counter()
                    turn(copies[i])
                    wall = time.perf_counter() - start
                    turns[i].append((wall, cpu_seconds(pids[i]) - own, cpu_seconds(neighbours) - others))
        cells = []
        for taken in turns:
            walls, cpus, theirs = zip(*taken, strict=True)
            free = free or statistics.median(walls)  # the first copy is the plain one
            cell = f"{free / statistics.median(walls):.3f} / {sum(cpus) / sum(walls):.2f}"
            cells.append(cell + (f" / {sum(theirs) / sum(walls):.2f}" if neighbours else ""))
        print(f"| {name} | {where} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = common_arguments(__doc__)
    parser.add_argument("--programs", nargs="*", choices=["steps", "six-threads"], default=["steps", "six-threads"])
    parser.add_argument("--rounds", type=int, default=5, help="in each setting")
    parser.add_argument("--settings", nargs="+", choices=list(SETTINGS)[1:], default=list(SETTINGS)[1:])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        ways = ways_of(args, 1, folder)
        print("Each cell is speed / cores / the neighbours' cores.\n")
        print(f"| program | where | {' | '.join(way for way, _ in ways)} |\n|---|---|{'---|' * len(ways)}")
        for model in args.model:
            with servers(model, 1, ways, args) as copies:
                compare(f"llama-server, {model.stem}", copies, partial(complete, prompt=64, tokens=256), args)
        if args.programs:
            command = [native(args, folder), *args.programs]
            copies = [stack.enter_context(started(way, prefix + command)) for way, prefix in ways]
            for copy in copies:
                copy.line()
            for name in args.programs:
                compare(name, copies, partial(Copy.turn, name=name), args)


if __name__ == "__main__":
    main()
