"""A proxy on loopback that plants one fault in front of a real server."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


class Refusal(Exception):
    """Raised by `request` to answer with HTTP 500."""


@contextmanager
def proxy(url, request=lambda path, body: None, answer=lambda body, data: None, stays=False):
    """Yield its URL. `request` may change a body, and `answer` each JSON answer or chunk.

    With `stays`, it reads a stream to its end although the client has left.
    """

    def changed(body, line):
        start = "data: " if line.startswith("data: ") else ""
        with suppress(ValueError):
            answer(body, data := json.loads(line.removeprefix(start)))
            return start + json.dumps(data)
        return line

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            try:
                request(self.path, body)
            except Refusal:
                return self.send_error(500, "planted")
            with client.stream(self.command, self.path, json=body or None) as got:
                self.send_response(got.status_code)
                self.end_headers()
                for line in got.iter_lines():
                    try:
                        self.wfile.write(f"{changed(body, line)}\n".encode())
                    except ConnectionError:
                        if not stays:
                            break
            return None

        do_POST = do_GET

        def log_message(self, *args):
            """Stay quiet."""

    limits = httpx.Limits(max_keepalive_connections=0)
    with (
        httpx.Client(base_url=url, trust_env=False, timeout=120, limits=limits) as client,
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
    ):
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
