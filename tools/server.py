"""Runs greedy completions in a llama-server on loopback, with Ternel preloaded."""

import json
import os
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from cache import TERNEL_LIBRARY, get_preload_environment

ADDRESS = "127.0.0.1"
TIMEOUT_SECONDS = 120
PROMPTS = tuple("Once upon a time, in a land far away," * count for count in (1, 6))


@dataclass(frozen=True)
class ServerResult:
    # The tokens for each of PROMPTS.
    tokens: list[list[int]]
    draft_count: int
    accepted_count: int
    log: str


class ServerError(Exception):
    pass


def send_request(port: int, path: str, body: dict[str, object] | None = None) -> dict[str, Any]:
    with closing(HTTPConnection(ADDRESS, port, timeout=TIMEOUT_SECONDS)) as connection:
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
        response = connection.getresponse()
        if response.status != 200:
            raise ServerError(f"{path} returned status {response.status}: {response.read().decode(errors='replace')}")
        return dict(json.load(response))


def wait_until_healthy(process: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError, ServerError):
            send_request(port, "/health")
            return
        time.sleep(0.1)
    raise ServerError(f"llama-server exited, or was not healthy within {TIMEOUT_SECONDS} seconds")


def run_completions(program: Path, model_path: Path, slot_count: int, *options: str) -> ServerResult:
    """Sends `slot_count` requests at a time. Raises ServerError, with the server's last log line, if one fails."""
    with socket.create_server((ADDRESS, 0)) as listener:
        port = listener.getsockname()[1]
    environment = os.environ | get_preload_environment(TERNEL_LIBRARY)
    environment |= {"OMP_WAIT_POLICY": "passive", "TERNEL_LOG": "2"}
    command = [str(program), "-m", str(model_path), "--host", ADDRESS, "--port", str(port), "-np", str(slot_count)]
    # The grammar keeps a random model's text valid UTF-8, which the server requires. Its length prevents an
    # early end, since newer servers reject `ignore_eos` together with a grammar.
    body = {"n_predict": 24, "temperature": 0, "grammar": "root ::= [a-z ]{400}", "return_tokens": True}

    def request_completion(prompt: str) -> dict[str, Any]:
        return send_request(port, "/completion", {**body, "prompt": prompt, "cache_prompt": False})

    with tempfile.TemporaryFile("w+", errors="replace") as log_file:
        failure, completions = None, []
        with subprocess.Popen([*command, *options], env=environment, stdout=log_file, stderr=log_file) as process:
            try:
                wait_until_healthy(process, port)
                with ThreadPoolExecutor(slot_count) as executor:
                    completions = list(executor.map(request_completion, PROMPTS))
            except (OSError, ServerError) as error:
                failure = error
            finally:
                process.terminate()
        log_file.seek(0)
        log = log_file.read()
    if failure:
        last_line = ["", *(line for line in log.splitlines() if not line.startswith("ternel: total"))][-1]
        raise ServerError(f"{failure}; its log ends with: {last_line}")
    draft_count, accepted_count = (
        sum(completion["timings"].get(key, 0) for completion in completions) for key in ("draft_n", "draft_n_accepted")
    )
    return ServerResult([completion["tokens"] for completion in completions], draft_count, accepted_count, log)
