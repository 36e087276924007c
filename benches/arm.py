"""Estimates the cycles of ops on Arm cores, with Ternel and in the published llama.cpp without it.

QEMU records the instructions that each op runs, and llvm-mca times a sample of them on its model of a core.
It does not model caches, memory or branch prediction. `arm.py [PATTERN]` runs the cases that match.
"""

import itertools
import os
import random
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from cache import install_conda_packages
from cross import QEMU, build_for_arm
from hosts import build_host
from programs import compile_program

HOST = "v0.9.0-arm"
# A sample is WINDOW_COUNT windows of WINDOW_LENGTH consecutive instructions.
WINDOW_COUNT, WINDOW_LENGTH = 60, 400
LAYER_CASES = [f"{kind}:f32:{tokens}" for kind in ("dense", "delta", "router") for tokens in (1, 6)]
CASES = [
    *(f"matmul:{name}:{tokens}" for name in ("q2_0", "q1_0", "tq1_0", "tq2_0") for tokens in (1, 2, 48)),
    *(f"repacked:q1_0:{tokens}" for tokens in (1, 2, 48)),
    *(f"attention:{name}:{tokens}" for name in ("f16", "q8_0") for tokens in (1, 4, 64)),
    *LAYER_CASES,
]


@dataclass(frozen=True)
class Core:
    llvm_model: str
    isa: str
    # The CPU that QEMU emulates, and the variant of ggml's CPU library that such a core gets.
    qemu_cpu: str
    variant: str


CORES = [
    # LLVM times this one with its model of the A57. The N1 is the same core, and has a model of its own.
    Core("cortex-a76", "dotprod", "neoverse-n1", "armv8.2_2"),
    Core("neoverse-n1", "dotprod", "neoverse-n1", "armv8.2_2"),
    Core("neoverse-v1", "i8mm", "max,sve256=on,sme=off", "armv8.6_1"),
    Core("apple-m1", "dotprod", "neoverse-n1", "armv8.2_2"),
]

# Each block of code that ran, in order, as its instructions' bytes in hexadecimal.
Trace = list[tuple[str, ...]]


def parse_traces(log: Iterator[str]) -> Iterator[Trace]:
    """Yields the traces between pairs of `trace_mark` calls. QEMU shows a block's bytes before it first runs."""
    blocks: dict[str, tuple[str, ...]] = {}
    new_block: list[str] = []
    trace: Trace | None = None
    for line in log:
        if line.startswith("0x"):
            new_block.append(bytes.fromhex(line.split()[1])[::-1].hex())
        elif line.startswith("Trace "):
            address = line.split()[2]
            if new_block:
                blocks[address], new_block = tuple(new_block), []
            if line.endswith("trace_mark\n"):
                yield from [] if trace is None else [trace]
                trace = [] if trace is None else None
            elif trace is not None:
                trace.append(blocks[address])


def sample_trace(trace: Trace) -> tuple[list[str], int]:
    """Returns windows from all over a trace, and the trace's instruction count."""
    instructions, rng = list(itertools.chain.from_iterable(trace)), random.Random(1)
    step = len(instructions) // WINDOW_COUNT
    if step <= WINDOW_LENGTH:
        return instructions, len(instructions)
    starts = (first * step + rng.randrange(step - WINDOW_LENGTH) for first in range(WINDOW_COUNT))
    return [word for start in starts for word in instructions[start : start + WINDOW_LENGTH]], len(instructions)


@cache
def record_samples(core: Core, library: Path | None, cases: tuple[str, ...]) -> list[tuple[list[str], int, int]]:
    """Returns, for each case, a sample, the instruction count and the multiply-add count."""
    preload = ["-E", f"LD_PRELOAD={library}", "-E", f"TERNEL_ISA={core.isa}", "-E", "TERNEL_LOG=0"] if library else []
    variant = build_host(HOST) / f"libggml-cpu-{core.variant}.so"
    command = [
        *QEMU,
        "-cpu",
        core.qemu_cpu,
        *preload,
        "-d",
        "in_asm,exec,nochain",
        compile_program("traced_ops", HOST),
        variant,
    ]
    with subprocess.Popen(
        [*map(str, command), *cases], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout is not None and process.stderr is not None
        samples = [sample_trace(trace) for trace in parse_traces(process.stderr)]
        multiply_adds = [int(line) for line in process.stdout]
    if len(multiply_adds) != len(cases):
        sys.exit(f"{cases[len(multiply_adds)]} failed under QEMU")
    return [(*trace_sample, amount) for trace_sample, amount in zip(samples, multiply_adds, strict=True)]


def run_llvm_tool(tool: str, text: str, *options: str) -> str:
    path = install_conda_packages("llvm-22", "llvm-tools=22.1.2") / "bin" / tool
    command = [str(path), "-triple=aarch64" if tool == "llvm-mc" else "-mtriple=aarch64", *options]
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def estimate_cycles(core: Core, instructions: list[str], instruction_count: int) -> float:
    text = run_llvm_tool(
        "llvm-mc", re.sub("(..)", r"0x\1 ", "".join(instructions)), "--disassemble", f"-mcpu={core.llvm_model}"
    )
    # llvm-mca charges a call as if it were a function's whole body.
    text = re.sub(r"^\t(blr?|ret)\b.*", "\tb #0", text, flags=re.MULTILINE)
    # Cores fuse this with the next instruction, which the end of a window may have cut off.
    text = re.sub(r"^\tmovprfx.*", "", text, flags=re.MULTILINE)
    # The cortex-a76 model has no figures for atomics, of which an op has a handful.
    mca_options = (
        "-iterations=1",
        "-instruction-info=0",
        "-resource-pressure=0",
        "-skip-unsupported-instructions=lack-sched",
    )
    report = run_llvm_tool("llvm-mca", text, f"-mcpu={core.llvm_model}", *mca_options)
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) * instruction_count / len(instructions)


def main(pattern: str = "") -> None:
    library = Path(os.environ.get("TERNEL_LIBRARY") or build_for_arm() / "libternel.so")
    cases = tuple(case for case in CASES if re.search(pattern, case))
    ternel_cases = tuple(case.replace("repacked", "matmul") for case in cases)
    columns = []
    for core in CORES:
        representative = next(other for other in CORES if other.isa == core.isa)
        cells = []
        for ternel_sample, host_sample in zip(
            record_samples(representative, library, ternel_cases),
            record_samples(representative, None, cases),
            strict=True,
        ):
            with_ternel, without_ternel = (
                estimate_cycles(core, instructions, instruction_count) / (multiply_adds or 1000)
                for instructions, instruction_count, multiply_adds in (ternel_sample, host_sample)
            )
            cells.append(f"{with_ternel:.3g} / {without_ternel:.3g} = {without_ternel / with_ternel:.2f}x")
        columns.append(cells)
    print("Cycles per multiply-add, or thousands of cycles for a layer's ops: Ternel / ggml = gain\n")
    print(f"| Case | {' | '.join(core.llvm_model for core in CORES)} |\n|---{'|---' * len(CORES)}|")
    for row in zip(cases, *columns, strict=True):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
