"""Sharing a bundle, through the real Hub client and a mock of the Hub on loopback."""

import base64
import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

COMMIT = "a" * 40
PROGRAM = """
import sys
from guardgen import Bundle, BundleError

bundle = Bundle.load(sys.argv[1])
bundle.push_to_hub("someone/guard")
print(Bundle.load("someone/guard").identity)
for attempt in (lambda: bundle.push_to_hub("someone/guard"), lambda: Bundle.load("someone/typo")):
    try:
        attempt()
    except BundleError as error:
        print(error)
bundle.push_to_hub("someone/guard", overwrite=True)
"""


class Hub(BaseHTTPRequestHandler):
    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        url = f"http://127.0.0.1:{hub.server_port}/someone/guard"
        if "/preupload/" in self.path:
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return self.send({"files": [file | mode for file in json.loads(body)["files"]]})
        if "/commit/" in self.path:
            for item in (line["value"] for line in map(json.loads, body.splitlines()[1:])):
                hub.files[item["path"]] = base64.b64decode(item["content"])
            return self.send({"commitUrl": f"{url}/commit/{COMMIT}", "commitOid": COMMIT})
        hub.requests.append(json.loads(body))
        return self.send({"url": url})

    def do_GET(self):
        files = self.server.files
        if "someone/guard" not in self.path:
            return self.send({}, 404)
        if "/resolve/" in self.path:
            return self.send(files[self.path.rpartition("/")[2]])
        if "/tree/" in self.path:
            return self.send(
                [
                    {"type": "file", "path": n, "size": len(c), "oid": tag(c)}
                    for n, c in files.items()
                ]
            )
        return self.send(
            {"id": "someone/guard", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
        )

    do_HEAD = do_GET

    def send(self, content, status=200):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for header in (
            ("Content-Length", len(body)),
            ("ETag", tag(body)),
            ("X-Repo-Commit", COMMIT),
        ):
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


def tag(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.requests = {}, []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_pushed_bundle_loads_by_its_repository_id(hub, bundle_of, tmp_path):
    bundle = bundle_of("latentshield")
    bundle.save(tmp_path / "guard")
    settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
    settings |= {"HF_TOKEN": "test", "HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": "0"}
    command = [sys.executable, "-c", PROGRAM, tmp_path / "guard"]
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    identity, refusal, missing = result.stdout.splitlines()
    assert identity == bundle.identity
    assert "overwrite=True" in refusal and "someone/typo is neither" in missing
    assert b"guardgen latentshield" in hub.files["README.md"]
    assert hub.requests[0].get("private") or hub.requests[0]["visibility"] == "private"
