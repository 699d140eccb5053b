"""Servers on free loopback ports: a real `guardgen serve` process, or an app on a thread."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import uvicorn
from openai import OpenAI

CHAT = "/v1/chat/completions"


@dataclass
class Server:
    process: subprocess.Popen | None
    port: int
    log: Path | None
    key: str

    def __post_init__(self):
        self.url = f"http://127.0.0.1:{self.port}"
        headers = {"Authorization": f"Bearer {self.key}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)
        self.openai = OpenAI(base_url=f"{self.url}/v1", api_key=self.key, max_retries=0)

    def metric(self, name):
        lines = self.http.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))

    def connect(self, body, sent=None):
        """A socket that has sent a chat request, or just the first `sent` bytes of its body."""
        data = json.dumps(body).encode()
        head = (
            f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {self.key}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
        )
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=120)
        connection.sendall(head.encode() + data[:sent])
        return connection


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


@contextmanager
def serving(log, *arguments, key=""):
    command = [sys.executable, "-m", "guardgen", "serve", "--port", "0", *map(str, arguments)]
    with log.open("w") as output:
        environment = os.environ | {"GUARDGEN_API_KEY": key}
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)

    def announced():
        assert process.poll() is None, log.read_text()
        return re.search(r":(\d+)/v1", log.read_text())

    try:
        yield Server(process, int(eventually(announced)[1]), log, key or "unused")
    finally:
        process.kill()
        process.wait()


@contextmanager
def running(app):
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            eventually(lambda: server.started)
            yield Server(None, listener.getsockname()[1], None, "unused")
        finally:
            server.should_exit = True
            thread.join()
