"""Sharing a bundle, through the real Hub client and a mock of the Hub on loopback."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from guardgen import Bundle, BundleError, InputError

REPO = "someone/guard"
FIRST, SECOND = (
    Bundle.load(Path(__file__).parent / "frozen" / "format-2" / name)
    for name in ("latentshield", "aligntree")
)


class Hub(BaseHTTPRequestHandler):
    """One repository. Commit n is the number n in 40 digits, and `main` is the last."""

    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        url = f"{constants.ENDPOINT}/{REPO}"
        if self.headers["Authorization"] != "Bearer test":
            return self.send({}, 403)
        if "/preupload/" in self.path:
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return self.send({"files": [file | mode for file in json.loads(body)["files"]]})
        if "/commit/" in self.path:
            items = [line["value"] for line in map(json.loads, body.splitlines()[1:])]
            added = {item["path"]: base64.b64decode(item["content"]) for item in items}
            commit = f"{len(hub.commits):040}"
            hub.commits.append(hub.commits[-1] | added)
            return self.send({"commitUrl": f"{url}/commit/{commit}", "commitOid": commit})
        if self.path.endswith("/create") and hub.private is None:
            request = json.loads(body)
            hub.private = bool(request.get("private")) or request.get("visibility") == "private"
        return self.send({"url": url})

    def do_GET(self):
        hub = self.server
        hub.reads += 1
        if REPO not in self.path or (
            hub.private and self.headers["Authorization"] != "Bearer test"
        ):
            return self.send({}, 404, {"X-Error-Code": "RepoNotFound"})
        asked = re.search(r"/(?:revision|tree|resolve)/(?!main)(\w+)", self.path)
        if asked and not asked[1].isdigit():
            return self.send({}, 404, {"X-Error-Code": "RevisionNotFound"})
        number = int(asked[1]) if asked else len(hub.commits) - 1
        files, commit = hub.commits[number], f"{number:040}"
        if "/resolve/" in self.path:
            return self.send(files[self.path.rpartition("/")[2]], 200, {"X-Repo-Commit": commit})
        if "/tree/" in self.path:
            return self.send(
                [
                    {"type": "file", "path": n, "size": len(c), "oid": tag(c)}
                    for n, c in files.items()
                ]
            )
        siblings = [{"rfilename": name} for name in files]
        return self.send({"id": REPO, "sha": commit, "private": hub.private, "siblings": siblings})

    do_HEAD = do_GET

    def send(self, content, status=200, headers=()):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for header in {"Content-Length": len(body), "ETag": tag(body), **dict(headers)}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:0] if self.server.cut and "/resolve/" in self.path else body)

    def log_message(self, *_):
        pass


def tag(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits, server.private, server.cut, server.reads = [{}], None, False, 0
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_TOKEN_PATH": str(tmp_path / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", "test")
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_pushed_bundle_loads_by_its_name_and_can_be_pinned(hub):
    pinned = FIRST.push_to_hub(REPO)
    assert hub.private and b"guardgen latentshield" in hub.commits[-1]["README.md"]
    with pytest.raises(BundleError, match="overwrite=True"):
        SECOND.push_to_hub(REPO)
    SECOND.push_to_hub(REPO, overwrite=True)
    assert Bundle.load(REPO).identity == SECOND.identity
    assert Bundle.load(pinned).identity == FIRST.identity
    assert Bundle.load(REPO, revision=f"{1:040}").identity == FIRST.identity
    with pytest.raises(InputError, match="disagree"):
        Bundle.load(pinned, revision="main")
    with pytest.raises(InputError, match="local path"):
        Bundle.load(".", revision="main")
    with pytest.raises(BundleError, match="no branch, tag or commit 'v9'"):
        Bundle.load(f"{REPO}@v9")
    with pytest.raises(BundleError, match="someone/typo is neither"):
        Bundle.load("someone/typo")


def test_a_public_repository_gets_nothing_unasked(hub):
    hub.private = False
    with pytest.raises(BundleError, match=r"is public.*private=False"):
        FIRST.push_to_hub(REPO, overwrite=True)
    assert hub.commits == [{}]
    FIRST.push_to_hub(REPO, private=False)
    assert Bundle.load(REPO).identity == FIRST.identity
    hub.private = True
    with pytest.warns(UserWarning, match="stays private"):
        SECOND.push_to_hub(REPO, private=False, overwrite=True)


def test_options_reach_the_download(hub, tmp_path, monkeypatch):
    FIRST.push_to_hub(REPO)
    monkeypatch.setenv("HF_TOKEN", "other")
    with pytest.raises(BundleError, match="HTTP 403"):
        FIRST.push_to_hub(REPO)
    with pytest.raises(BundleError, match="log in"):
        Bundle.load(REPO)
    assert Bundle.load(REPO, token="test", cache_dir=tmp_path / "own").identity == FIRST.identity
    hub.reads = 0
    assert Bundle.load(REPO, cache_dir="own", local_files_only=True).identity == FIRST.identity
    with pytest.raises(BundleError, match="local_files_only"):
        Bundle.load(REPO, local_files_only=True)
    assert hub.reads == 0


def test_a_repository_that_is_not_a_bundle(hub):
    hub.commits.append({"README.md": b"A model", "model.safetensors": b""})
    with pytest.raises(BundleError, match=f"{REPO} is not a bundle"):
        Bundle.load(REPO)
    with pytest.raises(BundleError, match="other than a bundle"):
        FIRST.push_to_hub(REPO, overwrite=True)
    hub.commits.append({"README.md": b"Made on the website"})
    with pytest.raises(BundleError, match=r"replace its README\.md"):
        FIRST.push_to_hub(REPO)
    FIRST.push_to_hub(REPO, overwrite=True)
    assert Bundle.load(REPO).identity == FIRST.identity


def test_a_cut_download_is_named_and_can_be_repeated(hub, monkeypatch):
    FIRST.push_to_hub(REPO)
    monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's own attempts
    hub.cut = True
    with pytest.raises(BundleError, match=r"connection.*try again"):
        Bundle.load(REPO)
    hub.cut = False
    assert Bundle.load(REPO).identity == FIRST.identity


def test_a_folder_named_like_the_owner_does_not_hide_the_repository(hub):
    FIRST.push_to_hub(REPO)
    Path("someone").mkdir()
    with pytest.raises(BundleError, match=f"write {REPO}@main"):
        Bundle.load(REPO)
    assert Bundle.load(f"{REPO}@main").identity == FIRST.identity
