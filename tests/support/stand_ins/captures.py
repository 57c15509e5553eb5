"""What the stand-ins replay. The logs come from the stored records in tests/fixtures/format1."""

import json
import re
import tarfile

from tests.support.command import FIXTURES

LOGS = ("cpu", "software", "fallback")

_MODEL = r"(?:/home/user/\.cache|/cache)/llama-harness/canary/\w+/canary\.gguf|/home/user/work/m\.gguf"
_WANTED = re.compile(rf"({'|'.join(LOGS)}|check-server)/|served/server-help|bench/bench-(help|001)|deep/operations")


def write_captures(folder):
    stored = _read_stored_files()
    answers = {
        each["path"]: each["answer"] for each in map(json.loads, stored["check-server/requests.jsonl"].splitlines())
    }
    captures = {
        "cli-help.txt": (FIXTURES / "help/f5e6915.txt").read_text(),
        "server-help.txt": _without_command(stored["served/server-help.log"]),
        "bench-help.txt": _without_command(stored["bench/bench-help.log"]),
        "devices.txt": _without_command(stored["fallback/devices.log"]),
        "props.json": _with_placeholders(answers["/props"]),
        "models.json": _with_placeholders(answers["/v1/models"]),
        "cpu-traced.jsonl": _split_at_exit(stored["deep/operations.log"])[0],
    }
    for name in LOGS:
        captures[f"{name}-run.jsonl"], captures[f"{name}-exit.jsonl"] = _split_at_exit(stored[f"{name}/run.log"])
        captures[f"{name}-load.json"] = _server_load(stored, name)
        captures[f"{name}-bench.txt"] = _bench_log(stored, name)
    folder.mkdir(exist_ok=True)
    for name, text in captures.items():
        (folder / name).write_text(text, encoding="utf-8")


def _read_stored_files():
    stored = {}
    for path in FIXTURES.glob("format1/*.tar.xz"):
        with tarfile.open(path) as archive:
            for member in archive:
                if member.isfile() and _WANTED.match(name := member.name.removeprefix("./")):
                    stored[name] = archive.extractfile(member).read().decode()
    return stored


def _without_command(text):
    return text.partition("\n")[2]


def _with_placeholders(text):
    return re.sub(_MODEL, "@MODEL@", text).replace("f5e6915", "@COMMIT@")


def _split_at_exit(text):
    """Return what llama-cli logged before it was told to exit, and what it logged afterwards."""
    end = text.rindex("\n", 0, text.index("cleaning up before exit")) + 1
    return _with_placeholders(text[:end]), _with_placeholders(text[end:])


def _server_load(stored, name):
    """Return a server's log up to `listening on`. llama-cli runs a server inside, so its log starts like a server's."""
    log = (
        _parse_text_log(stored["check-server/server.log"])
        if name == "cpu"
        else _parse_json_log(stored[f"{name}/run.log"])
    )
    listening = next(index for index, (_, message) in enumerate(log) if "listening on" in message)
    return re.sub(
        r"(?<=listening on http://)[\d.:]+", "@ADDRESS@", _with_placeholders(json.dumps(log[: listening + 1]))
    )


def _bench_log(stored, name):
    """Return llama-bench's log. Only the CPU's was captured: the others are llama-cli's, without its server's lines."""
    if name == "cpu":
        return _with_placeholders(stored["bench/bench-001.log"])
    messages = (message for _, message in _parse_json_log(stored[f"{name}/run.log"]))
    log = "".join(text for text in messages if not re.match(r"(srv|slot|que|res|cmn) ", text))
    return _with_placeholders(log.replace("splits = 2,", "splits = @SPLITS@,"))


def _parse_text_log(text):
    """Return the level and the message of each entry."""
    _, *parts = re.split(r"^\d+\.\d\d\.\d{3}\.\d{3} ([IW]) ", text, flags=re.MULTILINE)
    return [({"I": "info", "W": "warn"}[mark], message) for mark, message in zip(parts[::2], parts[1::2], strict=True)]


def _parse_json_log(text):
    entries = map(json.loads, text.splitlines())
    return [(entry["level"], entry["msg"]) for entry in entries if entry["type"] == "log"]
