"""A stand-in for the Hugging Face hub on loopback, with as much of its API as a download uses."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPOSITORY = "org/model"
_PATH = re.compile(rf"(?:/api/models)?/{REPOSITORY}/(revision|tree|resolve)/([^/]+)/?(.*)")


def _entry(name, data):
    entry = {"type": "file", "path": name, "size": len(data)}
    entry["oid"] = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    if name.endswith((".gguf", ".safetensors")):
        entry["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 134}
    return entry


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()

    def reset(self):
        self.commits, self.main, self.token, self.requests, self.downloads = {}, None, None, [], []
        self.refusals = []

    def push(self, files):
        self.main = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[self.main] = files
        return self.main


@contextmanager
def serving():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, given = self.server, self.headers["Authorization"]
        hub.requests.append(self.path)
        if hub.refusals and (status := hub.refusals.pop(0)):
            return self.reply(status, {"error": "busy"}, {"Retry-After": "0"})
        if hub.token and given != f"Bearer {hub.token}":
            # The worst that a hub could do: quote the token.
            return self.reply(401, {"error": f"refused {given}"}, {"X-Error-Message": f"refused {given}"})
        found = _PATH.fullmatch(urlsplit(self.path).path)
        commit = found and (hub.main if found[2] == "main" else found[2])
        if commit not in hub.commits:
            return self.reply(404, {"error": "not found"})
        files, name = hub.commits[commit], unquote(found[3])
        if found[1] == "revision":
            return self.reply(200, {"id": REPOSITORY, "sha": commit})
        if found[1] == "tree":
            return self.reply(200, [_entry(*each) for each in files.items()])
        if self.command == "GET":
            hub.downloads.append(name)
        entry = _entry(name, files[name])
        return self.reply(200, files[name], {"X-Repo-Commit": commit, "ETag": entry.get("lfs", entry)["oid"]})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": str(len(data)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    def log_message(self, *_):
        pass
