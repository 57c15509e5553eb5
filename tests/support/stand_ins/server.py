"""The HTTP API and the log of the stand-in llama-server, which serves the canary.

server.c starts this script and sends it each connection over stdin. It imports only the standard library.
"""

import argparse
import json
import os
import random
import re
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path

SPECIAL = ["<unk>", "<s>", "</s>", "<|reply|>", *(f"<|table{state}|>" for state in range(6))]
BOS, EOS, SPACE = 1, 2, len(SPECIAL) + 256
GENERATION_PROMPT = "".join(SPECIAL[4:]) + "<|reply|>"


def tokenize(text, add_special=False):
    tokens = [BOS] if add_special else []
    for part in re.split(f"({'|'.join(map(re.escape, SPECIAL))})", text):
        if part in SPECIAL:
            tokens.append(SPECIAL.index(part))
        else:
            tokens += [SPACE if byte == ord(" ") else len(SPECIAL) + byte for byte in part.encode()]
    return tokens


def detokenize(tokens):
    pieces = [*map(str.encode, SPECIAL), *(bytes([byte]) for byte in range(256)), b" "]
    return b"".join(pieces[token] for token in tokens).decode(errors="replace")


def apply_template(messages):
    return "".join(f"{message['content']}\n" for message in messages) + GENERATION_PROMPT


def first_fit(request):
    """Return JSON that has the first of each property's values, if the request has a schema."""
    if schema := request.get("response_format", {}).get("json_schema", {}).get("schema"):
        return json.dumps({name: each["enum"][0] for name, each in schema["properties"].items()})
    return None


class HttpError(Exception):
    """The status and the message of a refusal."""


class Server:
    def __init__(self, options):
        self.options = options
        self.started = time.monotonic()
        self.lock = threading.Lock()
        self.task = self.generated = 0
        self.prompts = []
        self.last_chat = []

    def read_capture(self, name):
        """Return a captured JSON file, with this server's values for its placeholders."""
        host = f"[{self.options.host}]" if ":" in self.options.host else self.options.host
        values = {"MODEL": self.options.model, "COMMIT": self.options.commit, "ADDRESS": f"{host}:{self.options.bound}"}
        text = (self.options.captures / name).read_text(encoding="utf-8")
        return json.loads(re.sub(r"@(MODEL|COMMIT|ADDRESS)@", lambda match: json.dumps(values[match[1]])[1:-1], text))

    def log(self, message, level="info"):
        if level == "debug" and self.options.verbosity < 5:
            return
        micros = int((time.monotonic() - self.started) * 1e6)
        if self.options.log_jsonl:
            entry = {"type": "log", "time": micros, "level": level, "msg": message}
            os.write(1, json.dumps(entry, separators=(",", ":")).encode() + b"\n")
        else:
            stamp = (
                f"{micros // 60_000_000}.{micros // 1_000_000 % 60:02}.{micros // 1000 % 1000:03}.{micros % 1000:03}"
            )
            os.write(2, os.fsencode(f"{stamp} {level[0].upper()} {message}"))

    def generate(self, prompt, limit, ignore_eos=False, forced=None):
        """Return the reply, whether `limit` cut it short, and the timings, which are also logged."""
        reply = tokenize(forced or self.options.reply.removeprefix(detokenize(prompt).partition(GENERATION_PROMPT)[2]))
        tokens = (reply * limit if ignore_eos else [*reply, EOS])[:limit]
        counts = {"prompt": len(prompt), "predicted": len(tokens)}
        timings = {"cache_n": 0}
        with self.lock:
            slot = f"id  0 | task {self.task} |"
            for (name, count), label in zip(counts.items(), ("prompt eval", "eval"), strict=True):
                ms = random.randrange(1000, 900_000) / 1000
                each, rate = ms / max(count, 1), 1000 * count / ms
                timings |= {f"{name}_n": count, f"{name}_ms": ms}
                timings |= {f"{name}_per_token_ms": each, f"{name}_per_second": rate}
                self.log(
                    f"slot print_timing: {slot} {label:>11} time = {ms:10.2f} ms / {count:5} tokens "
                    f"({each:8.2f} ms per token, {rate:8.2f} tokens per second)\n"
                )
            ms, count = timings["prompt_ms"] + timings["predicted_ms"], sum(counts.values())
            self.log(f"slot print_timing: {slot}       total time = {ms:10.2f} ms / {count:5} tokens\n")
            self.log(f"slot      release: {slot} stop processing: n_tokens = {count - 1}, truncated = 0\n")
            self.log("srv  update_slots: all slots are idle\n")
            self.task += len(tokens) + 1
            self.generated += len(tokens)
        return detokenize(token for token in tokens if token != EOS), EOS not in tokens, timings

    def complete(self, request):
        prompt, limit = request["prompt"], request.get("n_predict", 16)
        prompt = tokenize(prompt, add_special=True) if isinstance(prompt, str) else prompt
        if any(isinstance(each, list) for each in prompt):  # after a dropped connection, the harness would wait
            raise HttpError(501, "A stand-in computes no logits")
        self.prompts.append(prompt)
        if len(self.prompts) >= float(os.environ.get("STAND_IN_MIX_UP", "inf")):
            prompt = self.prompts[0]
        text, cut, timings = self.generate(prompt, limit, request.get("ignore_eos", False))
        counts = {"tokens_predicted": timings["predicted_n"], "tokens_evaluated": timings["prompt_n"]}
        counts["tokens"] = tokenize(text)
        return {"content": text, "stop": True, "stop_type": "limit" if cut else "eos", **counts, "timings": timings}

    def chat(self, request):
        if not isinstance(request["messages"], list):
            raise HttpError(400, "Expected 'messages' to be an array")
        if (status := os.environ.get("STAND_IN_ERRORS")) and "fail" in str(request["messages"]):
            raise HttpError(int(status), "planted")
        prompt = tokenize(apply_template(request["messages"]), add_special=True)
        text, cut, timings = self.generate(prompt, request.get("max_tokens") or 16, forced=first_fit(request))
        usage = {"prompt_tokens": len(prompt), "completion_tokens": timings["predicted_n"]}
        cached = next((index for index, (a, b) in enumerate(zip(prompt, self.last_chat, strict=False)) if a != b), 0)
        self.last_chat = prompt
        counts = {"usage": usage, "timings": timings | {"cache_n": cached, "prompt_n": len(prompt) - cached}}
        end = {"index": 0, "finish_reason": "length" if cut else "stop"}
        if not request.get("stream"):
            choice = {**end, "message": {"role": "assistant", "content": text}}
            return {"object": "chat.completion", "model": self.options.model, "choices": [choice], **counts}
        deltas = [{"role": "assistant", "content": None}, *({"content": letter} for letter in text)]
        chunks = [{"choices": [{"index": 0, "finish_reason": None, "delta": delta}]} for delta in deltas]
        chunks.append({"choices": [{**end, "delta": {}}], **counts})
        return "".join(f"data: {event}\n\n" for event in [*map(json.dumps, chunks), "[DONE]"])

    def metrics(self):
        if not self.options.metrics:
            raise HttpError(501, "This server does not support metrics endpoint. Start it with `--metrics`")
        return f"llamacpp:tokens_predicted_total {self.generated}\n"

    def answer(self, path, request, authorization):
        if self.options.api_key and path != "/health" and authorization != f"Bearer {self.options.api_key}":
            raise HttpError(401, "Invalid API Key")
        routes = {
            "/health": lambda: {"status": "ok"},
            "/props": lambda: self.read_capture("props.json"),
            "/v1/models": lambda: self.read_capture("models.json"),
            "/lora-adapters": lambda: [
                {"id": index, "path": path, "scale": 1.0} for index, path in enumerate(self.options.lora)
            ],
            "/slots": lambda: [{"id": 0, "id_task": self.task}],
            "/metrics": self.metrics,
            "/tokenize": lambda: {"tokens": tokenize(request["content"], request.get("add_special", False))},
            "/detokenize": lambda: {"content": detokenize(request["tokens"])},
            "/apply-template": lambda: {"prompt": apply_template(request["messages"])},
            "/completion": lambda: self.complete(request),
            "/v1/completions": lambda: {"choices": [{"text": self.options.reply}]},
            "/v1/chat/completions": lambda: self.chat(request),
        }
        if path not in routes:
            raise HttpError(404, "File Not Found")
        return routes[path]()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        request = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        try:
            status, answer = 200, self.server.answer(self.path, request, self.headers.get("Authorization"))
        except HttpError as error:
            status, message = error.args
            answer = {"error": {"code": status, "message": message}}
        if isinstance(answer, str):
            kind = "text/event-stream" if request.get("stream") else "text/plain"
        else:
            kind, answer = "application/json", json.dumps(answer)
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(answer.encode())))
        self.end_headers()
        self.wfile.write(answer.encode())

    do_POST = do_GET

    def log_message(self, *args):
        """Keep Python's request lines out of the log."""


def serve_connection(connection, server):
    with connection, suppress(ConnectionError):
        Handler(connection, ("", 0), server)


def parse_options():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("-m", "--model")
    parser.add_argument("-lv", dest="verbosity", type=int, default=4)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--api-key", default=os.environ.get("LLAMA_API_KEY"))
    parser.add_argument("--lora", action="append", default=[])
    parser.add_argument("--log-jsonl", action="store_true")
    parser.add_argument("--metrics", action="store_true")
    captures, log, reply, commit, bound, *args = sys.argv[1:]
    given = argparse.Namespace(captures=Path(captures), log=log, reply=reply, commit=commit, bound=bound)
    return parser.parse_known_args(args, given)[0]


def main():
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # server.c decides when to stop
    server = Server(parse_options())
    for level, message in server.read_capture(f"{server.options.log}-load.json"):
        server.log(message, level)
    with socket.socket(fileno=0) as channel, suppress(ConnectionError):
        while (received := socket.recv_fds(channel, 1, 1))[0] == b"c":
            channel.send(b"k")
            connection = socket.socket(fileno=received[1][0])
            threading.Thread(target=serve_connection, args=(connection, server), daemon=True).start()
        if received[0] == b"q":
            server.log("srv    operator(): operator(): cleaning up before exit...\n")


if __name__ == "__main__":
    main()
