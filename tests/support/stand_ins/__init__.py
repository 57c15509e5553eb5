"""Stand-ins for llama.cpp's programs, which replay what the real programs printed for the canary.

Three logs can be replayed: `cpu`, `software` (full offload to lavapipe) and `fallback` (the Vulkan build with
`-dev none`). The arguments choose among them, as they would in the real programs. These variables plant faults:

    STAND_IN_LOG         the name of the log, whatever the arguments are
    STAND_IN_REPLY       what the model says, in place of READY
    STAND_IN_ATTENTION   the value of --flash-attn with which the model says ?
    STAND_IN_STATUS      the exit status of llama-cli
    STAND_IN_SPEED       llama-bench's tokens per second, in place of 1000
    STAND_IN_ARITHMETIC  `wrong` fails a test of test-backend-ops
    STAND_IN_SPLITS      the graph splits in llama-bench's log of a device
    STAND_IN_SERVER      llama-server crashes at its `load` or its `stop`, or is `deaf` to SIGTERM
    STAND_IN_ERRORS      llama-server answers a chat that holds the word "fail" with this HTTP status
    STAND_IN_MIX_UP      from this request to /completion on, llama-server answers the first prompt that it got
"""

import fcntl
import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from tests.support.command import ROOT, wait_for
from tests.support.project import CMAKE
from tests.support.stand_ins.captures import write_captures

SOURCES = Path(__file__).parent
NO_ARITHMETIC = "witnesses: {arithmetic: off}\n"
PROGRAMS = {
    "llama-cli": "cli.c",
    "llama-server": "server.c",
    "llama-bench": "bench.c",
    "test-backend-ops": "backend_ops.c",
}

_TARGETS = """\
option(GGML_VULKAN "" OFF)
execute_process(COMMAND git rev-parse --short=7 HEAD WORKING_DIRECTORY ${CMAKE_SOURCE_DIR}
    OUTPUT_VARIABLE commit OUTPUT_STRIP_TRAILING_WHITESPACE)
add_compile_definitions(COMMIT="${commit}")
""" + "".join(f"add_executable({program} {source})\n" for program, source in PROGRAMS.items())


def ask_for_no_arithmetic(folder):
    """A stand-in computes nothing. Recipes in the working folder take the place of the shipped ones."""
    (folder / "recipes").mkdir(exist_ok=True)
    for name in ("cpu.yaml", "vulkan.yaml"):
        (folder / "recipes" / name).write_text((ROOT / "recipes" / name).read_text() + NO_ARITHMETIC)


@dataclass
class RunningServer:
    url: str
    port: int
    log: Path
    process: subprocess.Popen


@dataclass
class StandIns:
    folder: Path
    python: str = sys.executable
    script: Path = SOURCES / "server.py"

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
                write_captures(self.folder / "captures")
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
            "PYTHON": self.python,
            "SERVER_SCRIPT": self.script,
            "DEFAULT_LOG": log,
            "DEFAULT_REPLY": reply,
        }
        return "".join(f"#define {name} {json.dumps(str(text), ensure_ascii=False)}\n" for name, text in values.items())
