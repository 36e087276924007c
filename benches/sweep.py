"""Sweeps formats, batch sizes, shapes and threads against the peers. `make bench` and `make bench-quick`.

`ternel bench` does the timing. This prints the findings, and writes every row to target/bench.json.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from math import prod

from cache import PROJECT, log_progress
from hosts import build_host, get_host_name
from peers import TERNEL, build_ik_peer, get_default_isa, list_other_isas

TOKEN_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 17, 24, 32, 48, 64, 100, 256, 512, 2048)
SQUARE_SHAPE = "4096x4096"
DENSE_SHAPES = ("2048x2048", "6144x2048", "2048x6144", "1024x4096", "12288x4096", "4096x12288", "17408x5120", "48x5120")
OUTPUT_HEAD_SHAPES = ("151669x2048", "248320x5120")
EXPERT_SHAPES = ("640x2560x512x10", "2560x640x512x10", "512x2048x256x8", "2048x512x256x8")
# A peer's speed is flat long before this, and one pass already takes it half a second.
MAX_MULTIPLY_ADDS = 9e9
# The fields that are common to rows that differ only in their batch size.
Series = tuple[str, str, str, int]


@dataclass(frozen=True)
class Row:
    kind: str
    format: str
    shape: str
    tokens: int
    threads: int
    # Ternel's billions of multiply-adds per second: the median and its interval.
    rate: tuple[float, float, float]
    memory_limit: float
    # For each peer, its own median rate and Ternel's ratio to it, with the interval.
    peers: dict[str, tuple[float, float, float, float]]

    def __str__(self) -> str:
        return f"{self.format} {self.shape} {self.kind}, {self.tokens} tokens, {self.threads} threads"

    def get_series(self) -> Series:
        return self.kind, self.format, self.shape, self.threads

    def format_ratio(self, peer: str) -> str:
        return "{1:.2f} ({2:.2f}-{3:.2f})".format(*self.peers[peer]) if peer in self.peers else ""

    def get_seconds(self, statistic_index: int) -> float:
        return count_active_weights(self.shape) * self.tokens / self.rate[statistic_index] / 1e9


def count_active_weights(shape: str) -> int:
    rows, row_length, *experts = map(int, shape.split("x"))
    return rows * row_length * prod(experts[1:])


def run_bench(
    kind: str, shapes: Iterable[str], tokens: Iterable[int], threads: int, *options: str, isa: str = "", **peers: str
) -> list[Row]:
    """Times Ternel, preloaded into the current host, against that host and `peers`."""
    isa = isa or get_default_isa()
    command = [str(TERNEL), "bench", str(build_host(get_host_name(isa))), "--json", f"--threads={threads}", *options]
    command += [*(f"--shapes={shape}" for shape in shapes), f"--tokens={','.join(map(str, tokens))}"]
    command += [f"--beside={peer}" for peer in peers.values()]
    names = {"host": "current"} | {peer: name for name, peer in peers.items()}

    def scale_estimate(estimate: dict[str, float], unit: float) -> tuple[float, float, float]:
        return estimate["median"] / unit, estimate["low"] / unit, estimate["high"] / unit

    rate = "multiply_adds_per_second"
    rows = []
    for row in json.loads(subprocess.check_output(command, env=os.environ | {"TERNEL_ISA": isa}))["rows"]:
        peer_results = {
            names[p["name"]]: (p[rate]["median"] / 1e9, *scale_estimate(p["ratio"], 1)) for p in row["peers"]
        }
        ternel_rate, limit = scale_estimate(row[rate], 1e9), row["memory_limit"] / 1e9
        rows.append(Row(kind, row["format"], row["workload"], row["tokens"], threads, ternel_rate, limit, peer_results))
    return rows


def select_fastest(runs: list[list[Row]]) -> list[Row]:
    return [max(repetitions, key=lambda row: row.rate[0]) for repetitions in zip(*runs, strict=True)]


def measure_headline_cases(is_quick: bool) -> list[Row]:
    """Times the cases that have targets, with more rounds and every peer."""
    ik, scalar = build_ik_peer(), f"host:{build_host('scalar')}"
    patched, rounds = f"patched:{build_host('patched')}", f"--rounds={3 if is_quick else 11}"
    plug_in = f"plug-in:{build_host('scalar')}"
    q2_0 = (rounds, "--formats=q2_0")
    rows = run_bench("cached", ["2048x2048"], [1], 1, "--in-cache", *q2_0, scalar=scalar)
    for threads in (1, 2):
        log_progress(f"the headline cases, {threads} threads")
        rows += run_bench(
            "headline", [SQUARE_SHAPE], (1, 3, 8, 16, 64, 512), threads, rounds, "--formats=q2_0,q1_0", ik=ik
        )
        rows += run_bench("headline", [SQUARE_SHAPE], (1, 512), threads, rounds, "--formats=tq1_0,tq2_0")
        rows += run_bench("code 3", [SQUARE_SHAPE], (1, 3, 8, 16, 256), threads, "--code3", *q2_0)
        rows += run_bench("scalar", [SQUARE_SHAPE], (1, 16), threads, *q2_0, scalar=scalar)
        rows += run_bench(
            "integration",
            [SQUARE_SHAPE],
            (1, 16, 256),
            threads,
            *q2_0,
            rust="rust",
            c="c",
            patched=patched,
            plug=plug_in,
        )
    rows += run_bench("headline", EXPERT_SHAPES[:2], (1, 512), 2, *q2_0)
    rows += run_bench("code 3", EXPERT_SHAPES[:2], (1, 512), 2, "--code3", *q2_0)
    tenfold = ("1024x1024", "10240x1024", "1024x10240")
    # These are compared with each other and not interleaved, so each keeps the fastest of several runs.
    return rows + select_fastest([run_bench("tenfold", tenfold, (1, 10, 100), 1, "--formats=q2_0") for _ in range(5)])


def measure_other_isas() -> list[Row]:
    """Times the cases that have targets, on each other ISA of this CPU."""
    rows = []
    for isa in list_other_isas():
        log_progress(f"the {isa} ISA")
        rows += run_bench(
            f"{isa}, cached", ["2048x2048"], [1], 1, "--in-cache", "--rounds=11", "--formats=q2_0", isa=isa
        )
        rows += run_bench(isa, [SQUARE_SHAPE], [512], 1, "--rounds=11", isa=isa)
        rows += run_bench(isa, [SQUARE_SHAPE], [1], 2, "--rounds=11", isa=isa)
        rows += run_bench(isa, [SQUARE_SHAPE], (3, 8, 16, 64, 512), 2, "--rounds=11", "--formats=q2_0", isa=isa)
        rows += run_bench(isa, EXPERT_SHAPES[:2], (1, 512), 2, "--rounds=11", "--formats=q2_0", isa=isa)
    return rows


def print_prism_formats(rounds: int) -> None:
    """No mainline host has these, so they go through the Rust API, interleaved with Q2_0."""
    print("\n| format / Q2_0 | 1 token, 2 threads | 512 tokens, 1 thread |\n|---|---|---|")
    ratios = defaultdict(list)
    for tokens, threads in [(1, 2), (512, 1)] * rounds:
        command = [
            str(TERNEL),
            "bench",
            "--json",
            f"--shapes={SQUARE_SHAPE}",
            f"--tokens={tokens}",
            f"--threads={threads}",
        ]
        base, *rows = json.loads(subprocess.check_output([*command, "--formats=q2_0,pq2_0,ptq1_0"]))["rows"]
        for row in rows:
            rate = "multiply_adds_per_second"
            ratios[row["format"], tokens].append(row[rate]["median"] / base[rate]["median"])
    for name in ("PQ2_0", "PTQ1_0"):
        print(f"| {name} | {statistics.median(ratios[name, 1]):.2f} | {statistics.median(ratios[name, 512]):.2f} |")


def group_by_series(rows: list[Row]) -> dict[Series, list[Row]]:
    batches = defaultdict(list)
    for row in rows:
        batches[row.get_series()].append(row)
    return batches


def find_inversions(rows: list[Row]) -> list[tuple[Row, Row]]:
    """Returns the pairs in which a batch takes over 10% longer than a larger one, beyond their intervals."""
    pairs = ((a, b) for group in group_by_series(rows).values() for a in group for b in group if a.tokens < b.tokens)
    return [(a, b) for a, b in pairs if a.get_seconds(2) > 1.1 * b.get_seconds(1)]


def remeasure_outliers(rows: list[Row]) -> list[Row]:
    """Three rounds of 2000 cases always produce outliers by chance, so each outlier is measured again.

    The batches of one matrix alternate, so that a slow period affects them all, and each keeps its fastest run.
    """
    outliers = [row for pair in find_inversions(rows) for row in pair] + [
        row for row in rows if row.peers["current"][1] < 1
    ]
    remeasured: dict[tuple[Series, int], Row] = {}
    for series, batches in group_by_series(outliers).items():
        kind, format_name, shape, threads = series
        options = ["--rounds=5", f"--formats={format_name}", *(["--code3"] if "code 3" in kind else [])]
        runs = run_bench(kind, [shape], sorted({row.tokens for row in batches}) * 3, threads, *options)
        remeasured |= {(series, run.tokens): run for run in sorted(runs, key=lambda run: run.rate[0])}
    latest = ((row, remeasured.get((row.get_series(), row.tokens), row)) for row in rows)
    return [replace(new, peers=row.peers | new.peers) for row, new in latest]


def measure_grid(is_quick: bool, seed: int) -> list[Row]:
    rng = random.Random(seed)
    random_shapes = [f"{rng.randrange(20, 9000)}x{256 * rng.randrange(1, 40)}" for _ in range(2)]
    shapes = (
        (DENSE_SHAPES[-1], EXPERT_SHAPES[2], *random_shapes)
        if is_quick
        else (SQUARE_SHAPE, *DENSE_SHAPES, *OUTPUT_HEAD_SHAPES, *EXPERT_SHAPES, *random_shapes)
    )
    ik = {} if is_quick else {"ik": build_ik_peer()}
    rows = []
    for shape in shapes:
        log_progress(f"sweeping {shape}")
        limit = MAX_MULTIPLY_ADDS / (8 if is_quick else 1)
        tokens = [
            count for count in TOKEN_COUNTS[:: 3 if is_quick else 1] if count * count_active_weights(shape) <= limit
        ]
        for threads in (1, 2):
            rows += run_bench("grid", [shape], tokens, threads, **(ik if shape == SQUARE_SHAPE else {}))
            if shape in (SQUARE_SHAPE, EXPERT_SHAPES[2]):
                rows += run_bench("grid, code 3", [shape], tokens, threads, "--code3")
    return remeasure_outliers(rows)


def print_report(rows: list[Row]) -> None:
    peers = ("current", "ik", "scalar", "rust", "c", "patched", "plug")
    print(f"\n| case | Ternel | memory limit | {' | '.join(peers)} |\n|{'---|' * (3 + len(peers))}")
    for row in (row for row in rows if not row.kind.startswith("grid")):
        print(f"| {row} | {row.rate[0]:.0f} | {row.memory_limit:.0f} | {' | '.join(map(row.format_ratio, peers))} |")

    swept = sorted((row for row in rows if row.kind.startswith("grid")), key=lambda row: row.peers["current"][1])
    print(f"\n{len(swept)} cases against the current host. The lowest ratios:")
    for row in swept[:12]:
        print(f"  {row}: {row.format_ratio('current')}")
    print(f"Slower than the current host, beyond the noise: {sum(row.peers['current'][3] < 1 for row in swept)}")

    slower = find_inversions(swept)
    print(f"Batches that take over 10% longer than a larger one, beyond the noise: {len(slower)}")
    for small, large in slower:
        print(f"  {small}: {small.get_seconds(0) / large.get_seconds(0):.2f} times {large.tokens} tokens")

    tenfold = [row for row in rows if row.kind == "tenfold"]
    work = [(count_active_weights(row.shape) * row.tokens, row) for row in tenfold]
    steps = ((a, b) for x, a in work for y, b in work if y == 10 * x and (a.shape == b.shape or a.tokens == b.tokens))
    growth = max(b.get_seconds(0) / a.get_seconds(0) for a, b in steps)
    print(f"Ten times the work takes at most {growth:.1f} times the time")


def print_attention_report(is_quick: bool) -> None:
    def measure_heads(
        heads: str, cells: Iterable[int], tokens: Iterable[int], *options: str, isa: str = "", **peers: str
    ) -> list[Row]:
        sizes = (f"--attention={heads}", f"--cells={','.join(map(str, cells))}")
        return run_bench(isa or get_default_isa(), [], tokens, 2, *sizes, *options, isa=isa, **peers)

    log_progress("attention")
    typical_heads, rounds = "16x8x128,32x8x128,24x4x256,16x2x256", f"--rounds={3 if is_quick else 7}"
    rows = measure_heads(typical_heads, [4096], (1, 4, 32, 256), rounds, "--caches=f16,q8_0", ik=build_ik_peer())
    rows += measure_heads("32x8x128", [4096], (1, 256), rounds, "--caches=q4_0")
    for isa in list_other_isas():
        rows += measure_heads("32x8x128", [4096], (1, 4, 256), rounds, "--caches=f16,q8_0", isa=isa)
    print("\n| case | Ternel | memory limit | current | ik |\n|---|---|---|---|---|")
    for row in rows:
        ratios = f"{row.format_ratio('current')} | {row.format_ratio('ik')}"
        print(f"| {row} | {row.rate[0]:.0f} | {row.memory_limit:.0f} | {ratios} |")

    swept = []
    for isa in [get_default_isa(), *([] if is_quick else list_other_isas())]:
        swept += measure_heads(
            "4x4x64,6x2x72,5x1x80,8x1x576", (256, 1001), (1, 7, 100), "--caches=f16,bf16,f32,q4_0", isa=isa
        )
        swept += measure_heads("4x2x128", [2048], [2048], isa=isa)
    lengths = measure_heads("4x2x128", (1311, 13107, 131072), (1, 16), "--rounds=5")
    for row in sorted(swept + lengths, key=lambda row: row.peers["current"][1])[:8]:
        print(f"  {row}: {row.format_ratio('current')}")
    growth = max(10 * short.rate[0] / long.rate[0] for short, long in zip(lengths, lengths[2:], strict=False))
    print(f"Those are the lowest of {len(swept + lengths)} ratios")
    print(f"Ten times the cells take at most {growth:.1f} times the time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--seed", type=int, default=int(time.time()), help="draws two of the shapes")
    options = parser.parse_args()
    print(f"seed {options.seed}, ISA {get_default_isa()}", flush=True)
    rows = (
        measure_headline_cases(options.quick)
        + ([] if options.quick else measure_other_isas())
        + measure_grid(options.quick, options.seed)
    )
    (PROJECT / "target" / "bench.json").write_text(json.dumps([asdict(row) for row in rows]))
    print_report(rows)
    print_prism_formats(3 if options.quick else 7)
    print_attention_report(options.quick)


if __name__ == "__main__":
    main()
