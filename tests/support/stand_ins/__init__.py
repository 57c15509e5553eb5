"""Stand-ins for llama-cli and llama-server, which replay what the real programs printed for the canary.

Three logs can be replayed: `cpu`, `software` (full offload to lavapipe) and `fallback` (the Vulkan build with
`-dev none`). The arguments choose among them, as they would in the real programs. These variables override that:

    STAND_IN_LOG     the name of the log
    STAND_IN_REPLY   what the model says, in place of READY
    STAND_IN_STATUS  the exit status of llama-cli
"""

import fcntl
import json
import os
import re
import subprocess
import sys
import tarfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from tests.support.command import FIXTURES, wait_for
from tests.support.project import CMAKE

SOURCES = Path(__file__).parent
LOGS = ("cpu", "software", "fallback")
PROGRAMS = {"llama-cli": "cli.c", "llama-server": "server.c"}

_PLACEHOLDERS = {
    r"/cache/llama-harness/canary/\w+/canary\.gguf|/home/user/work/m\.gguf": "@MODEL@",
    r"f5e6915": "@COMMIT@",
    r"(?<=listening on http://)[\d.:]+": "@ADDRESS@",
}
_TARGETS = """\
option(GGML_VULKAN "" OFF)
execute_process(COMMAND git rev-parse --short=7 HEAD WORKING_DIRECTORY ${CMAKE_SOURCE_DIR}
    OUTPUT_VARIABLE commit OUTPUT_STRIP_TRAILING_WHITESPACE)
add_compile_definitions(COMMIT="${commit}")
add_executable(llama-cli cli.c)
add_executable(llama-server server.c)
"""


@dataclass
class RunningServer:
    url: str
    port: int
    log: Path
    process: subprocess.Popen


@dataclass
class StandIns:
    folder: Path

    @property
    def bin_dir(self):
        """The folder for `--bin-dir`. All tests share it: copy it before changing anything."""
        return self.folder / "bin"

    def build(self):
        """Compile the programs, unless another pytest worker has done so."""
        self.bin_dir.mkdir(parents=True, exist_ok=True)
        with (self.folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not all((self.bin_dir / program).exists() for program in PROGRAMS):
                _write_captures(self.folder / "captures")
                (self.folder / "settings.h").write_text(self._settings())
                for program, source in PROGRAMS.items():
                    subprocess.run(
                        ["cc", "-I", self.folder, "-o", self.bin_dir / program, SOURCES / source], check=True
                    )
        return self

    def sources(self, log="", reply="READY"):
        """Return the files for `Project.commit` that build the stand-ins, with these defaults compiled in."""
        files = {name: (SOURCES / name).read_text() for name in ("common.h", *PROGRAMS.values())}
        cmake = CMAKE[: CMAKE.index("add_library")] + _TARGETS
        return files | {"CMakeLists.txt": cmake, "settings.h": self._settings(log, reply)}

    @contextmanager
    def server(self, model, log, *args, load="cpu", host="127.0.0.1", port=0, append=False, env=None):
        """Run llama-server on `model`, with its output in the file `log`. `load` names the log to replay.

        The server is killed at the end, so its log shows no shutdown unless the test terminates it first.
        """
        argv = [self.bin_dir / "llama-server", "-lv", "4", "-m", model, "--host", host, "--port", port, *args]
        env = {**os.environ, "STAND_IN_LOG": load, **(env or {})}
        with log.open("ab" if append else "wb") as file:
            start = file.tell()
            process = subprocess.Popen(list(map(str, argv)), stdout=file, stderr=file, env=env)

        def logged_port():
            written = log.read_bytes()[start:]
            assert process.poll() is None, written[-2000:]
            return re.search(rb"listening on http://\S+:(\d+)", written)

        with process:
            try:
                port = int(wait_for(logged_port, pause=0.01)[1])
                reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
                url = str(httpx.URL(scheme="http", host=reachable, port=port))
                httpx.get(f"{url}/health", trust_env=False, verify=False).raise_for_status()  # the log is complete
                yield RunningServer(url, port, log, process)
            finally:
                process.kill()

    def _settings(self, log="", reply="READY"):
        values = {
            "CAPTURES": self.folder / "captures",
            "PYTHON": sys.executable,
            "SERVER_SCRIPT": SOURCES / "server.py",
            "DEFAULT_LOG": log,
            "DEFAULT_REPLY": reply,
        }
        return "".join(f"#define {name} {json.dumps(str(text), ensure_ascii=False)}\n" for name, text in values.items())


def _write_captures(folder):
    """Write what the stand-ins replay, taken from the stored records."""
    stored = _read_stored_files()
    requests = [json.loads(line) for line in stored["check-server/requests.jsonl"].splitlines()]
    answers = {request["path"]: request["answer"] for request in requests}
    captures = {
        "cli-help.txt": (FIXTURES / "help/f5e6915.txt").read_text(),
        "server-help.txt": stored["served/server-help.log"].partition("\n")[2],
        "devices.txt": stored["fallback/devices.log"].partition("\n")[2],
        "props.json": _with_placeholders(answers["/props"]),
        "models.json": _with_placeholders(answers["/v1/models"]),
    }
    for name in LOGS:
        text = stored[f"{name}/run.log"]
        end = text.rindex("\n", 0, text.index("cleaning up before exit")) + 1
        captures[f"{name}-run.jsonl"] = _with_placeholders(text[:end], address=False)
        captures[f"{name}-exit.jsonl"] = _with_placeholders(text[end:], address=False)
        # llama-cli runs a server inside, so the start of its log is also a server's.
        load = _parse_text_log(stored["check-server/server.log"]) if name == "cpu" else _parse_json_log(text)
        listening = next(index for index, (_, message) in enumerate(load) if "listening on" in message)
        captures[f"{name}-load.json"] = _with_placeholders(json.dumps(load[: listening + 1]))
    folder.mkdir(exist_ok=True)
    for name, text in captures.items():
        (folder / name).write_text(text, encoding="utf-8")


def _read_stored_files():
    wanted = re.compile(rf"({'|'.join(LOGS)}|check-server)/|served/server-help")
    stored = {}
    for path in FIXTURES.glob("format1/*.tar.xz"):
        with tarfile.open(path) as archive:
            for member in archive:
                if member.isfile() and wanted.match(name := member.name.removeprefix("./")):
                    stored[name] = archive.extractfile(member).read().decode()
    return stored


def _with_placeholders(text, address=True):
    for pattern, placeholder in _PLACEHOLDERS.items():
        if address or placeholder != "@ADDRESS@":
            text = re.sub(pattern, placeholder, text)
    return text


def _parse_text_log(text):
    """Return the level and the message of each entry."""
    _, *parts = re.split(r"^\d+\.\d\d\.\d{3}\.\d{3} ([IW]) ", text, flags=re.MULTILINE)
    return [({"I": "info", "W": "warn"}[mark], message) for mark, message in zip(parts[::2], parts[1::2], strict=True)]


def _parse_json_log(text):
    entries = map(json.loads, text.splitlines())
    return [(entry["level"], entry["msg"]) for entry in entries if entry["type"] == "log"]
