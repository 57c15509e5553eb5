"""Time `llama-harness explain` on logs of 100 MB, and take its peak memory. The target is 5 s and 150 MB."""

import json
from pathlib import Path

from benchmarks.common import COMMAND, harness, peak_megabytes, report, timed

LOGS = Path(__file__).resolve().parent.parent / "tests/fixtures/logs"
SIZE = 100_000_000
WARNING = (
    "[step 12/347] Building CXX object src/CMakeFiles/llama.dir/llama.cpp.o\n"
    "/src/llama.cpp:120:5: warning: unused variable 'error' [-Wunused-variable]\n"
    '  120 |     throw std::runtime_error("unable to allocate %s buffer");\n'
    "      |     ^~~~~\n"
)


def kinds():
    """Each kind of log, as its start and the part that repeats."""
    run = (LOGS / "lavapipe-ffn-on-cpu.log").read_text()
    requests = run[run.index("\n", run.index("listening on")) :]
    lines = run.splitlines(keepends=True)
    yield "a server: one load, then requests", run, requests, "utf-8"
    yield "a restart loop: nothing but loads", "", run, "utf-8"
    yield "the same in UTF-16", "", run, "utf-16"
    yield "the same as Docker's JSON lines", "", "".join(json.dumps({"log": line}) + "\n" for line in lines), "utf-8"
    yield "llama.cpp's JSON lines, at debug level", "", (LOGS / "lavapipe-full.jsonl").read_text(), "utf-8"
    ports = (4001, 4002)
    spawns = "".join(f"srv  load: spawning server instance with name=m{port} on port {port}\n" for port in ports)
    yield "a router: two models' loads", spawns, "".join(f"[{p:5}] {line}" for p in ports for line in lines), "utf-8"
    yield "compiler warnings", "", WARNING * 100, "utf-8"
    yield "one line without an end", "", "error " * 1000, "utf-8"


def explain(folder):
    path = folder / "large.log"
    for name, start, part, encoding in kinds():
        with path.open("w", encoding=encoding) as file:
            file.write(start)
            file.writelines([part] * (SIZE // len(part.encode(encoding)) + 1))
        megabytes = peak_megabytes([*COMMAND, "explain", path])
        seconds, explained = timed(harness, folder, "explain", path)
        found = f"{seconds:.1f} s, {megabytes:.0f} MB, placement {explained['offload']['placement']}"
        yield report(f"explain, {name}", found, "5 s, 150 MB", seconds <= 5 and megabytes <= 150)
