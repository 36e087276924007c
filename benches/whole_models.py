"""Times whole models with random weights in Ternel and its peers, in interleaved rounds.

    whole_models.py [--rounds N] [--host HOST] [--peers HOST,...] [--format FORMAT] [MODEL [NAME=VALUE...]]

MODEL is a shape of tools/models.py or a GGUF file, and the options are those of c_tests/logits.c. A HOST is the name of
a pinned host, or a path with a slash to any finished build of llama.cpp, ik_llama.cpp or PrismML's fork. Every
candidate runs the same file, except the pinned `ik`, which runs the shape in IQ2_BN. TERNEL_LIBRARY names the library
to time. Without MODEL, this times the cases of docs/speed.md, which need hosts that load PQ2_0 and PTQ1_0.
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from cache import TERNEL_LIBRARY, get_preload_environment
from hosts import get_host_name
from models import generate_model
from peers import get_default_isa
from programs import compile_program

# These pinned hosts are several times slower than Ternel, so they run only this many rounds.
SLOW_PEERS, SLOW_PEER_ROUND_COUNT = ("current", "scalar"), 2
PUBLISHED_MODELS = (
    ("1.7b", "Q1_0"),
    ("1.7b-g128", "Q2_0"),
    *(("bonsai2-27b-g128", format_name) for format_name in ("Q2_0", "PQ2_0", "PTQ1_0")),
)


class Measurement(NamedTuple):
    """One line of c_tests/logits.c's output. Rates are in tokens per second."""

    prompt_rate: float
    decode_rate: float
    resident_mib: float
    peak_mib: float


@dataclass(frozen=True)
class Settings:
    round_count: int
    # The host that Ternel is preloaded into.
    host: str
    peers: tuple[str, ...]
    format_name: str | None


class Candidate:
    """A process with a loaded model. It is stopped between its rounds, because idle threads spin."""

    def __init__(self, host: str, model_path: Path, options: list[str], environment: dict[str, str]) -> None:
        self.command = [str(compile_program("logits", host)), str(model_path), *options, "rounds=0"]
        self.log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115  (closed by `close`)
        self.process = subprocess.Popen(
            self.command,
            env=os.environ | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            text=True,
        )

    def run_round(self) -> Measurement:
        assert self.process.stdin is not None and self.process.stdout is not None
        self.process.send_signal(signal.SIGCONT)
        print(file=self.process.stdin, flush=True)
        line = next((line for line in self.process.stdout if line[:1].isdigit()), None)
        if line is None:
            sys.exit(f"{self.read_log()[-2000:]}\n{' '.join(self.command)} failed")
        self.process.send_signal(signal.SIGSTOP)
        return Measurement(*map(float, line.split()))

    def read_log(self) -> str:
        self.log.seek(0)
        return self.log.read()

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.log.close()


def get_model_path(model: str, host: str, format_name: str | None) -> Path:
    if model.endswith(".gguf"):
        return Path(model)
    return generate_model(model, "IQ2_BN" if host == "ik" else format_name or ("TQ2_0" if "maple" in model else "Q2_0"))


def measure_candidates(model: str, options: list[str], settings: Settings) -> dict[str, list[Measurement]]:
    with ExitStack() as stack:
        # A peer in Ternel's host loads the context that Ternel filled, which saves it minutes at depth.
        state_file = stack.enter_context(tempfile.NamedTemporaryFile())
        candidates = {}
        for name in ("ternel", *settings.peers):
            host = settings.host if name == "ternel" else name
            host = get_host_name(get_default_isa()) if host == "current" else host
            state_options = [f"state={state_file.name}"] if name in ("ternel", settings.host) else []
            environment = get_preload_environment(TERNEL_LIBRARY) | {"TERNEL_LOG": "1"} if name == "ternel" else {}
            model_path = get_model_path(model, host, settings.format_name)
            candidates[name] = Candidate(host, model_path, options + state_options, environment)
            stack.enter_context(closing(candidates[name])).run_round()
        if "ternel: version" not in candidates["ternel"].read_log():
            sys.exit(f"{candidates['ternel'].read_log()}\n{TERNEL_LIBRARY} computed nothing in {settings.host}")
        measurements: dict[str, list[Measurement]] = {name: [] for name in candidates}
        for index in range(settings.round_count):
            for name, candidate in candidates.items():
                if name not in SLOW_PEERS or index < SLOW_PEER_ROUND_COUNT:
                    measurements[name].append(candidate.run_round())
    return measurements


def compare_candidates(model: str, options: list[str], settings: Settings) -> None:
    """Prints a table row with each candidate's median rates, Ternel's ratio to them, and its memory."""
    measurements = measure_candidates(model, options, settings)
    cells = []
    for name, rounds in measurements.items():
        rates = [statistics.median(measurement[test] for measurement in rounds) for test in (0, 1)]
        pairs = list(zip(measurements["ternel"], rounds, strict=False))
        ratios = [statistics.median(ternel[test] / peer[test] for ternel, peer in pairs) for test in (0, 1)]
        speed = "{:.0f} / {:.1f} ({:.2f}x / {:.2f}x)".format(*rates, *ratios)
        cells.append(f"{name} {speed}, {rounds[-1].resident_mib:.0f} MiB, peak {rounds[-1].peak_mib:.0f}")
    print(f"| {model} {' '.join(options)} | {' | '.join(cells)} |", flush=True)


def measure_published_cases(settings: Settings) -> None:
    """Prints the whole-model tables of docs/speed.md."""
    for shape, format_name in PUBLISHED_MODELS:
        model_path = str(generate_model(shape, format_name))
        for options in (["prompt=256", "decode=32"], ["prompt=8", "decode=48", "draft=3"]):
            compare_candidates(model_path, options, settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--host", default="current", help="the host that Ternel is preloaded into")
    parser.add_argument("--peers", default="ik", help="the hosts that run without Ternel")
    parser.add_argument("--format", type=str.upper, help="the weight format of a shape")
    parser.add_argument("model", nargs="?")
    parser.add_argument("options", nargs="*")
    arguments = parser.parse_args()
    peers = tuple(filter(None, arguments.peers.split(",")))
    settings = Settings(arguments.rounds, arguments.host, peers, arguments.format)
    if arguments.model:
        compare_candidates(arguments.model, arguments.options, settings)
    else:
        measure_published_cases(settings)


if __name__ == "__main__":
    main()
