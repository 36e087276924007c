"""Tests Ternel in any finished llama.cpp build, and lists each fallback: `check_host.py DIRECTORY`.

`make test-host HOST=DIRECTORY` runs the C harness and then this script.
"""

import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from cache import TERNEL_LIBRARY, get_preload_environment, log_progress
from external_builds import find_library_directory
from logits import compute_logits, compute_relative_distance
from models import generate_model
from programs import compile_program
from server import ServerError, run_completions

MODELS = (
    *(("small", format_name) for format_name in ("Q2_0", "Q1_0", "TQ1_0", "TQ2_0")),
    ("moe", "Q2_0"),
    ("bitnet-small", "TQ2_0"),
    *(("bonsai2-small-g128", format_name) for format_name in ("Q2_0", "PQ2_0", "PTQ1_0")),
    ("bonsai2.5-small", "Q2_0"),
)
BASE_OPTIONS = ("prompt=40", "decode=12", "all=1")
# Options of c_tests/logits.c that must not change any logit bit.
VARIANTS = (
    *("threads=1", "threads=3 batch=7", "sequences=3", "slice=7", "draft=3"),
    *(f"draft={length} accept=cycle" for length in (1, 3, 8)),
    "sequences=2 draft=3 accept=cycle",
)
# Activations are rounded to eight bits before each matmul, so last-bit differences grow to a few percent. A host
# whose repacked kernels use one activation scale for each 256 values is up to 9% away; unrelated logits are 141% away.
MAX_DISTANCE = 0.15
# The `-o` and `-p` filters of test-backend-ops.
BACKEND_OP_FILTERS = (
    ("MUL_MAT,MUL_MAT_ID", "type_a=(q2_0|q1_0|tq1_0|tq2_0|pq2_0|ptq1_0),"),
    ("FLASH_ATTN_EXT", "hsk=(64|128),.*kv=512,nb=(1|3|35),"),
    ("GATED_DELTA_NET,GATED_DELTA_NET_TREE,FILL,SSM_CONV,RMS_NORM,L2_NORM,ROPE,SWIGLU", ""),
)


class Report:
    def __init__(self) -> None:
        self.failure_count = 0
        # For each message that Ternel logged about a fallback, the cases that caused it.
        self.fallbacks: defaultdict[str, set[str]] = defaultdict(set)

    def add_result(self, case: str, has_passed: bool, detail: str) -> None:
        self.failure_count += not has_passed
        print(f"{'ok    ' if has_passed else 'FAILED'} {case}: {detail}", flush=True)

    def collect_fallbacks(self, case: str, log: str) -> None:
        for message in re.findall(r"^ternel: (?!version |total )(.*)", log, re.MULTILINE):
            self.fallbacks[message].add(case)

    def print_fallbacks(self) -> None:
        print(f"\nFallbacks that Ternel logged: {len(self.fallbacks)}")
        for message, cases in sorted(self.fallbacks.items()):
            print(f"  {message}\n    in {', '.join(sorted(cases))}")


def check_backend_ops(program: Path, report: Report) -> None:
    environment = os.environ | get_preload_environment(TERNEL_LIBRARY) | {"TERNEL_LOG": "2"}
    for ops, parameters in BACKEND_OP_FILTERS:
        log_progress(f"test-backend-ops for {ops}")
        command = [str(program), "-b", "CPU", "-o", ops, "-p", parameters]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=False)
        summary = re.search(r"\d+/[1-9]\d* tests passed", result.stdout)
        has_passed = result.returncode == 0 and summary is not None and "ternel: total" in result.stderr
        report.add_result(f"test-backend-ops {ops}", has_passed, summary[0] if summary else "no test ran")
        report.collect_fallbacks("test-backend-ops", result.stderr)


def check_model(program: Path, name: str, format_name: str, report: Report) -> bool:
    """Returns whether the host can run the model at all."""
    case, model_path = f"{name} {format_name}", generate_model(name, format_name)
    bare = compute_logits(program, model_path, *BASE_OPTIONS)
    if bare.values is None:
        print(f"absent {case}: the host cannot run it even without Ternel")
        return False
    base = compute_logits(program, model_path, *BASE_OPTIONS, ternel_use="all")
    report.collect_fallbacks(case, base.log)
    if base.values is None or f"total {format_name} matmuls" not in base.log:
        report.add_result(case, False, f"Ternel computed no matmul, or the program failed: {base.get_last_log_line()}")
        return True
    distance = compute_relative_distance(base.values, bare.values)
    report.add_result(case, distance < MAX_DISTANCE, f"{distance:.1%} from the host's own logits")
    differing = []
    for variant in VARIANTS:
        result = compute_logits(program, model_path, *BASE_OPTIONS, *variant.split(), ternel_use="all")
        report.collect_fallbacks(case, result.log)
        if result.values is None:
            differing.append(f"{variant} ({result.get_last_log_line()})")
        elif result.values.tobytes() != base.values.tobytes():
            differing.append(variant)
    detail = f"logits change with {'; '.join(differing)}" if differing else f"same logits in {len(VARIANTS)} variants"
    report.add_result(case, not differing, detail)
    return True


def check_server(program: Path, report: Report) -> None:
    """Greedy text must not change when the model's MTP head drafts tokens."""
    log_progress("llama-server with draft-mtp")
    model_path = generate_model("bonsai2.5-small", "Q2_0")
    try:
        expected = run_completions(program, model_path, 1).tokens
        for slot_count in (1, 2):
            options = ("--spec-type", "draft-mtp", "--spec-draft-n-max", "3")
            result = run_completions(program, model_path, slot_count, *options)
            report.collect_fallbacks("llama-server", result.log)
            is_same = result.tokens == expected
            has_passed = is_same and 0 < result.accepted_count < result.draft_count and "matmuls: " in result.log
            detail = (
                f"{'same' if is_same else 'different'} text, {result.accepted_count} of {result.draft_count} accepted"
            )
            report.add_result(f"llama-server -np {slot_count} --spec-type draft-mtp", has_passed, detail)
    except ServerError as error:
        report.add_result("llama-server", False, str(error))


def main(path: str) -> None:
    directory, report = find_library_directory(path), Report()
    program = compile_program("logits", str(directory))
    for name, check_tool in (("test-backend-ops", check_backend_ops), ("llama-server", check_server)):
        if tool := shutil.which(name, path=f"{directory}{os.pathsep}{directory.parent / 'bin'}"):
            check_tool(Path(tool), report)
        else:
            print(f"absent {name}: it is not in this build")
    if not sum(check_model(program, name, format_name, report) for name, format_name in MODELS):
        report.add_result("models", False, "the host can run none of them")
    report.print_fallbacks()
    sys.exit(f"FAILED: {report.failure_count} checks" if report.failure_count else print("OK"))


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
