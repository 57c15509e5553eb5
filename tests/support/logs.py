"""Short logs, written from llama.cpp's format strings. None of this was captured."""

import codecs
import io
import json
import re

import harness
from harness.parsers.lines import Log
from harness.parsers.llama_log import read_facts

MIB = 2**20


def load_log(weights, *, claim="5/5", layers=None, extra=(), kv="CUDA0", splits=2, device="CUDA0 (NVIDIA L4)"):
    lines = [
        "llama_model_loader: loaded meta data with 23 key-value pairs and 39 tensors from m.gguf (version GGUF V3)",
        f"llama_prepare_model_devices: using device {device} (0000:01:00.0) - 2048 MiB free",
        *(f"load_tensors: layer {n:3} assigned to device {name}, is_swa = 0" for n, name in enumerate(layers or ())),
        *extra,
        *([f"load_tensors: offloaded {claim} layers to GPU"] if claim else []),
        *(f"load_tensors: {name:>12} model buffer size = {size:8.2f} MiB" for name, size in weights),
        "llama_context: constructing llama_context",
        f"llama_kv_cache: {kv:>10} KV buffer size =     8.00 MiB",
        *([f"sched_reserve: graph: nodes = 133, splits = {splits}, input objects = 4"] if splits else []),
    ]
    return "\n".join(lines) + "\n"


def facts_of(text, origin="foreign"):
    return read_facts(Log("test.log", [text]), origin)


def explained(log, **options):
    return harness.explain(io.BytesIO(log.encode() if isinstance(log, str) else log), **options)


def gist(found):
    """All that a wrapping must leave alone: everything but the text and numbers of the cited lines."""
    failure = found.failure and (found.failure.class_, found.failure.summary)
    return found.offload.model_dump(exclude={"evidence"}), failure, found.verdict


def _each_line(wrap):
    return lambda text: "".join(wrap(line) + "\n" for line in text.removesuffix("\n").split("\n")).encode()


def _prefixed(prefix):
    return _each_line(lambda line: prefix + line)


def _docker_json(line):
    return json.dumps({"log": line + "\n", "stream": "stderr", "time": "2026-01-02T03:04:05.678Z"}, ensure_ascii=False)


def _coloured(line, escape="\x1b"):
    """Compilers colour single words, so this does too. llama.cpp's JSON lines have no colours."""
    return line if line.startswith("{") else line.replace(" ", f"{escape}[22m{escape}[K {escape}[1;91m")


WRAPPINGS = {
    "journald": _prefixed("Jan 02 03:04:05 host llama-server[4321]: "),
    "journald JSON": _each_line(lambda line: json.dumps({"_PID": "4321", "MESSAGE": line})),
    "journald's older JSON": _each_line(lambda line: f'{{ "_PID" : "4321", "MESSAGE" : {json.dumps(line)} }}'),
    "journald JSON with colours": _each_line(lambda line: json.dumps({"MESSAGE": list(_coloured(line).encode())})),
    "Docker": _prefixed("2026-01-02T03:04:05.678901234Z "),
    "Docker Desktop": _prefixed("2026-01-02 03:04:05.678 | "),
    "Docker build": _prefixed("#12 34.56 "),
    "Docker JSON": _each_line(_docker_json),
    "Docker JSON with colours": _each_line(lambda line: _docker_json(_coloured(line))),
    "Compose": _prefixed("llama-1  | "),
    "GitHub Actions": _prefixed("build\tRun the model\t2026-01-02T03:04:05.6789012Z "),
    "quoted paste": _prefixed("> "),
    "paste without indents": _each_line(str.strip),
    "paste with hard spaces": _each_line(lambda line: line.replace("  ", " \N{NO-BREAK SPACE}")),
    "colours": _each_line(_coloured),
    "pasted colours": _each_line(lambda line: _coloured(line, "\ufffd")),
    "progress bar": _prefixed("=" * 2100 + "\r"),
    "CRLF": _each_line(lambda line: line + "\r"),
    "two terminals": _each_line(lambda line: line + "\r\r\r"),
    "pip in a Docker build": _prefixed("#7 9.876       "),
    "UTF-8 with BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "UTF-16 big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "stray bytes": lambda text: b"\x80\x00" + text.encode().replace(b"\n", b"\n\xff\xc3 "),
    "decimal commas": lambda text: re.sub(r"(\d)\.(\d+ (?:[KMG]i?B|ms)\b)", r"\1,\2", text).encode(),
}
