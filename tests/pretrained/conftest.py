"""A hub on the loopback interface, which the real client talks to."""

import hashlib
import http.server
import json
import re
import threading
import urllib.parse

import pytest
from huggingface_hub import constants


class Hub(http.server.HTTPServer):
    """Every model's name leads to the same repository."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.parents, self.refs = {}, {}, {}
        self.pull_requests, self.asked, self.private = [], [], False

    def commit(self, ref, folder, parent=None):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = {x.name: x.read_bytes() for x in folder.iterdir() if x.is_file()}
        self.refs |= {ref: commit, commit: commit}
        self.parents[commit] = parent
        return commit

    def pull_request(self, folder, parent, author="SFconvertbot", status="open"):
        number = len(self.pull_requests) + 1
        self.commit(f"refs/pr/{number}", folder, parent)
        request = {"num": number, "author": {"name": author}, "status": status}
        request |= {"title": "Adding `safetensors` variant of this model", "isPullRequest": True}
        request |= {"repo": {"name": "a/b", "type": "model"}}
        self.pull_requests.append(request | {"createdAt": "2024-01-01T00:00:00.000Z"})


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urllib.parse.urlsplit(self.path).path
        hub.asked.append(path)
        found = re.fullmatch(r"(?:/api/models)?/[^/]+/[^/]+/?([^/]*)/?([^/]*)/?(.*)", path)
        action, revision, file = map(urllib.parse.unquote, found.groups()) if found else [""] * 3
        if action == "discussions":
            requests = hub.pull_requests
            return self.reply({"discussions": requests, "count": len(requests), "start": 0})
        if not hub.commits:
            return self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
        if not (commit := hub.refs.get(revision or "main")):
            return self.reply({}, 404, {"X-Error-Code": "RevisionNotFound"})
        files, headers = hub.commits[commit], {"X-Repo-Commit": commit}
        ids = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if action == "resolve":
            if file not in files:
                return self.reply({}, 404, headers | {"X-Error-Code": "EntryNotFound"})
            return self.reply(files[file], 200, headers | {"ETag": ids[file]})
        if action == "tree":
            return self.reply(
                [{"type": "file", "path": x, "size": len(files[x]), "oid": ids[x]} for x in files]
            )
        if action == "commits":
            about = {"authors": [], "date": "2024-01-01T00:00:00.000Z", "title": "", "message": ""}
            return self.reply([about | {"id": x} for x in (commit, hub.parents[commit]) if x])
        siblings = [{"rfilename": name} for name in files]
        return self.reply(
            {"id": "a/b", "sha": commit, "private": hub.private, "siblings": siblings}
        )

    do_HEAD = do_GET

    def reply(self, body, status=200, headers=()):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (dict(headers) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """It starts empty, and so does the client's cache. `hub.go_offline()` sets HF_HUB_OFFLINE."""
    with Hub() as server:
        address = f"http://127.0.0.1:{server.server_port}"
        server.cache = tmp_path_factory.mktemp("hub")
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(server.cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        server.go_offline = lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
