"""Simulates a decode step, a draft batch and a prompt on more threads than the machine has.

    critical_path.py [--host HOST] [--barrier MICROSECONDS] [--phases THREADS] [--tests NAME,...] MODEL

TERNEL_LIBRARY must name a library that is built with the `simulation` feature. It plans each real graph for the
simulated thread count, and times every chunk on one thread. Here each chunk, at its minimum over the rounds, goes to
the thread that is free first, and a barrier follows each phase. The even split is the one-thread plan's time divided
by the thread count. Contention for memory and caches is not modeled, and the host's own nodes are left out.
"""

import argparse
import heapq
import os
import re
import subprocess
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from cache import TERNEL_LIBRARY, get_preload_environment
from programs import compile_program

THREAD_COUNTS = (1, 2, 8, 16, 64)


class Workload(NamedTuple):
    token_count: int
    round_count: int
    is_prompt: bool

    def get_options(self, graph_count: int) -> list[str]:
        """Returns the options with which c_tests/logits.c ends in `graph_count` graphs of this workload."""
        if self.is_prompt:
            return [f"prompt={self.token_count}", "decode=0", f"rounds={graph_count}"]
        return ["prompt=1", f"draft={self.token_count - 1}", f"decode={self.token_count * graph_count}"]


WORKLOADS = {"decode": Workload(1, 10, False), "draft": Workload(4, 6, False), "prompt": Workload(128, 2, True)}


class Phase(NamedTuple):
    op_names: str
    chunk_microseconds: list[float]


def run_model(command: list[str], **variables: str) -> subprocess.CompletedProcess[str]:
    environment = os.environ | get_preload_environment(TERNEL_LIBRARY) | variables
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise SystemExit(f"{command[0]} failed: {result.stderr[-500:]}")
    return result


def trace_plans(command: list[str], workload: Workload) -> dict[int, list[Phase]]:
    """Returns the phases for each thread count, with each chunk's minimum duration."""
    options = workload.get_options(workload.round_count * len(THREAD_COUNTS))
    trace = run_model(
        [*command, "threads=1", *options], TERNEL_SIMULATED_THREADS=",".join(map(str, THREAD_COUNTS))
    ).stderr
    rounds: defaultdict[int, list[list[Phase]]] = defaultdict(list)
    for thread_count, lines in re.findall(r"^graph (\d+)\n((?:phase .*\n)+)", trace, re.MULTILINE):
        rows = (line.split() for line in lines.splitlines())
        rounds[int(thread_count)].append([Phase(row[1], [int(value) / 1e3 for value in row[2:]]) for row in rows])
    if not rounds:
        raise SystemExit(f"{TERNEL_LIBRARY} printed no trace; build it with `--features simulation`")
    return {count: select_minimum(graphs[-workload.round_count :]) for count, graphs in rounds.items()}


def select_minimum(graphs: list[list[Phase]]) -> list[Phase]:
    """Combines the graphs that have the same chunks as the last one. Routed experts, for example, differ."""

    def get_structure(graph: list[Phase]) -> list[tuple[str, int]]:
        return [(phase.op_names, len(phase.chunk_microseconds)) for phase in graph]

    graphs = [graph for graph in graphs if get_structure(graph) == get_structure(graphs[-1])]
    return [
        Phase(
            samples[0].op_names,
            [min(times) for times in zip(*(phase.chunk_microseconds for phase in samples), strict=True)],
        )
        for samples in zip(*graphs, strict=True)
    ]


def compute_makespan(phase: Phase, thread_count: int) -> float:
    finish_times = [0.0] * thread_count
    for duration in phase.chunk_microseconds:
        heapq.heapreplace(finish_times, finish_times[0] + duration)
    return max(finish_times)


def sum_work(phases: list[Phase]) -> float:
    return sum(sum(phase.chunk_microseconds) for phase in phases)


def measure_two_threads(command: list[str], workload: Workload) -> float:
    """Returns the minimum wall-clock microseconds of one step on two real threads."""
    step_count = 1 if workload.is_prompt else 2
    options = [*workload.get_options(step_count), f"rounds={workload.round_count + 1}"]
    lines = run_model([*command, "threads=2", *options]).stdout.splitlines()
    return 1e6 * workload.token_count / max(float(line.split()[0 if workload.is_prompt else 1]) for line in lines)


def print_phases(phases: list[Phase], thread_count: int, barrier: float) -> None:
    """Lists the kinds of phase by the time that they add to an even split of their own work."""
    groups: defaultdict[tuple[str, int], list[Phase]] = defaultdict(list)
    for phase in phases:
        groups[phase.op_names, len(phase.chunk_microseconds)].append(phase)
    rows = []
    for (op_names, chunk_count), group in groups.items():
        duration = sum(compute_makespan(phase, thread_count) + barrier for phase in group)
        rows.append((duration - sum_work(group) / thread_count, duration, len(group), chunk_count, op_names))
    for row in sorted(rows, reverse=True):
        print("    {:.0f} us excess of {:.0f} us, {} phases of {} chunks: {}".format(*row))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("--host", default="current", help="a pinned host, or a path with a slash to a finished build")
    parser.add_argument("--barrier", type=float, default=1.5, help="the microseconds for one barrier")
    parser.add_argument("--phases", type=int, choices=THREAD_COUNTS, help="lists the phases for this thread count")
    parser.add_argument("--tests", default=",".join(WORKLOADS), help="any of %(default)s")
    arguments = parser.parse_args()
    command = [str(compile_program("logits", arguments.host)), str(arguments.model)]
    print("| test | threads | barriers | critical path, ms | / even split | work / one thread's | measured, ms |")
    print("|---|---|---|---|---|---|---|")
    for name in arguments.tests.split(","):
        plans = trace_plans(command, WORKLOADS[name])
        serial_work = sum_work(plans[1])
        for thread_count in THREAD_COUNTS[1:]:
            phases = plans[thread_count]
            duration = sum(compute_makespan(phase, thread_count) + arguments.barrier for phase in phases)
            measured = f"{measure_two_threads(command, WORKLOADS[name]) / 1e3:.2f}" if thread_count == 2 else ""
            ratios = f"{duration * thread_count / serial_work:.3f} | {sum_work(phases) / serial_work:.3f}"
            print(
                f"| {name} | {thread_count} | {len(phases)} | {duration / 1e3:.2f} | {ratios} | {measured} |",
                flush=True,
            )
            if thread_count == arguments.phases:
                print_phases(phases, thread_count, arguments.barrier)


if __name__ == "__main__":
    main()
