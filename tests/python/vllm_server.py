"""Runs `vllm serve` on loopback, and tells what it answered and what its workers called."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from typing import NamedTuple

# Otherwise vLLM reports its use, and finds its own address by aiming a socket at a public one.
LOCAL = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "SHOAL_SOCKET_IFNAME": "lo",
    "VLLM_TARGET_DEVICE": "cpu",
}
SMALL = "--dtype=float32 --max-model-len=128 --max-num-seqs=4 --kv-cache-memory-bytes=64M"
LIMIT = 900


class Served(NamedTuple):
    tokens: list[list[int]]
    log_probabilities: list[list[float]]
    # For each worker, how often its profile shows each name.
    events: list[Counter[str]]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def post(port, path, **fields):
    with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=LIMIT)) as connection:
        connection.request("POST", path, json.dumps(fields), {"Content-Type": "application/json"})
        response = connection.getresponse()
        body = response.read()
    assert response.status == 200, body
    return body and json.loads(body)


@contextlib.contextmanager
def server(model, options, variables):
    """Yields the port once the server is ready."""
    port = free_port()
    words = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *SMALL.split()]
    process = subprocess.Popen(
        [*words, "--host=127.0.0.1", f"--port={port}", *options],
        env=os.environ | LOCAL | variables,
        start_new_session=True,
    )
    try:
        deadline = time.monotonic() + LIMIT
        while True:
            assert process.poll() is None and time.monotonic() < deadline, "vLLM did not start"
            with contextlib.suppress(ConnectionError):
                socket.create_connection(("127.0.0.1", port)).close()
                break
            time.sleep(0.5)
        yield port
        process.terminate()
        process.wait(LIMIT)
    finally:
        # Its workers would outlive it.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def serve(model, prompts, options, *, setting, folder, at_once=1):
    """Greedy completions. Servers with one `folder` share vLLM's cache of compiled models."""
    traces = folder / f"traces-{time.monotonic_ns()}"
    profiler = {
        "profiler": "torch",
        "torch_profiler_dir": str(traces),
        "torch_profiler_with_stack": False,
        "torch_profiler_use_gzip": False,
        "ignore_frontend": True,
    }
    variables = {
        "SHOAL_REPLACE": setting,
        "HF_HUB_OFFLINE": "1",
        "VLLM_CACHE_ROOT": str(folder),
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        # Where this exists, replicas may share a NUMA node. Other values need threads to be bound.
        "VLLM_CPU_SIM_MULTI_NUMA": "0",
    }
    options = [*options.split(), f"--profiler-config={json.dumps(profiler)}"]
    with server(model, options, variables) as port:

        def complete(prompt):
            greedy = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
            details = {"logprobs": 0, "return_token_ids": True}
            return post(port, "/v1/completions", prompt=prompt, **greedy, **details)["choices"][0]

        post(port, "/start_profile")
        with ThreadPoolExecutor(at_once) as clients:
            answers = list(clients.map(complete, prompts))
        post(port, "/stop_profile")
    profiles = [json.loads(path.read_text())["traceEvents"] for path in traces.glob("*.json")]
    return Served(
        [answer["token_ids"] for answer in answers],
        [answer["logprobs"]["token_logprobs"] for answer in answers],
        [Counter(event["name"] for event in profile) for profile in profiles],
    )
