"""A real model answers through `vllm serve`, on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import requests
from engines import ENGINE, long

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextmanager
def server(*flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ENGINE | {"max_model_len": 64, "host": "127.0.0.1", "port": port}
    command = [Path(sys.prefix) / "bin/vllm", "serve", MODEL, *flags]
    for name, value in options.items():
        command += [f"--{name}", value if isinstance(value, str) else json.dumps(value)]
    environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with subprocess.Popen(command, env=environment, start_new_session=True) as process:
        try:
            _wait_for(process, port)
            yield f"http://127.0.0.1:{port}"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)


def _wait_for(process, port):
    deadline = time.monotonic() + 600
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(1)
    raise RuntimeError("the server did not start")


@long
def test_chat():
    question = {"role": "user", "content": "What is the capital of France?"}
    request = {"model": MODEL, "messages": [question], "temperature": 0, "max_tokens": 10}
    with server("--additional-config.anygemm.format", "mxfp6") as url, requests.Session() as client:
        client.trust_env = False  # A proxy must not come between us and loopback.
        reply = client.post(f"{url}/v1/chat/completions", json=request, timeout=300).json()
    assert "Paris" in reply["choices"][0]["message"]["content"]
