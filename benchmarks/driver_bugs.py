"""Which planted driver bugs `verify` catches, and how often it fails a healthy driver.

Each result is stored as it comes, and is measured again only when something that it depends on has changed.
"""

import argparse
import hashlib
import json
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.bug_effects import Probe, describe
from benchmarks.common import all_of, harness
from harness.schema.recipe import Witnesses
from harness.system.files import write_text
from tests.support.broken_driver import bugs as table
from tests.support.broken_driver import planted
from tests.support.command import ROOT

PARTS = ("logits", "verify", "healthy")
# Far above the rounding of 32-bit floats. The controls show that a run with no bug gives exactly 0.
SMALLEST_ERROR = 1e-6
# The same run would give the same result, so healthy runs differ in what they make the driver do.
HEALTHY = [[], ["run.env.GGML_VK_DISABLE_FUSION=1"], ["run.env.GGML_VK_DISABLE_F16=1"]]
# The shipped recipe asks for less. A user's own gets this.
DEFAULT = f"--set=witnesses.arithmetic={Witnesses().arithmetic}"
# The shim with no bug in it must change nothing, or the other rows would prove nothing.
CONTROLS = [
    table.Bug(name, "No bug", ".", work) for name, work in (("none", table.PROMPT), ("none-several", table.SEVERAL))
]


def _digest(*parts):
    data = (part.read_bytes() if isinstance(part, Path) else repr(part).encode() for part in parts)
    return hashlib.sha256(b"\0".join(data)).hexdigest()[:16]


def _sources(folder):
    return sorted(path for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".c", ".h"))


class Benchmark:
    def __init__(self, options, folder):
        self.options, self.folder = options, folder
        self.flags = [DEFAULT, *(["--bin-dir", options.bin_dir.resolve()] if options.bin_dir else [])]
        binaries = options.bin_dir.resolve() if options.bin_dir else _default_binaries(folder)
        self.store = options.results.resolve() / _digest(binaries / "llama-server")
        self.store.mkdir(parents=True, exist_ok=True)
        self.probe = Probe(binaries, self.store, folder, options.blocks)
        self.shim = _digest(*(path for path in _sources("tests/support/broken_driver") if path.suffix != ".py"))
        self.code = _digest(*_sources("harness"))

    def _stored(self, part, name, inputs, measure, still_holds=lambda result: True):
        """The stored result if it still holds, else a new one, or None if `part` was not asked for."""
        path = self.store / f"{name}-{_digest(*inputs)}.json"
        if path.exists() and still_holds(result := json.loads(path.read_text())):
            return result
        if part not in self.options.parts:
            return None
        write_text(path, json.dumps(result := measure()))
        print(f"{name}: {result}", file=sys.stderr, flush=True)
        return result

    def _verdict(self, part, name, inputs, flags, wanted):
        def measure():
            record = harness(
                self.folder, "verify", "vulkan-software", "--logs", self.store / "logs", *self.flags, *flags()
            )
            failure = record["failure"] or {}
            found = {key: failure.get(key) for key in ("class", "summary")}
            return {"verdict": record["verdict"], **found, "id": record["id"], "code": self.code}

        def still_holds(result):
            return result["code"] == self.code or (self.options.keep and wanted(result))

        return self._stored(part, name, inputs, measure, still_holds)

    def effect(self, bug):
        inputs = (self.shim, bug.kernels, bug.when, bug.shader, bug.dispatch, bug.work, self.options.blocks)
        return self._stored("logits", f"logits-{bug.name}", inputs, lambda: self.probe.effect(bug))

    def verify(self, bug):
        inputs = (self.shim, bug.kernels, bug.when, bug.shader, bug.dispatch)
        return self._verdict("verify", bug.name, inputs, lambda: ["--set", planted(bug.name, self.folder)], _caught)

    def healthy(self, index):
        """Runs alternate between the drivers."""
        drivers = [[], *([f"run.env.VK_DRIVER_FILES={path.resolve()}"] for path in self.options.other_mesa)]
        turn, driver = divmod(index, len(drivers))
        flags = [f"--set={setting}" for setting in HEALTHY[turn % len(HEALTHY)] + drivers[driver]]
        return self._verdict("healthy", f"healthy-{index}", flags, lambda: flags, _passed)


def _default_binaries(folder):
    built = harness(folder, "build", "smollm2", "--set", "backend=vulkan")  # this recipe needs all the programs used
    return Path(built["build"]["bin_dir"])


def _caught(result):
    """A failure for any other reason would say nothing about the arithmetic."""
    return bool(result) and result["class"] == "output"


def _passed(result):
    return result["verdict"] == "pass"


def _cell(result):
    if not result:
        return ""
    return "caught" if _caught(result) else "passes" if _passed(result) else result["class"] or result["verdict"]


def _print_table(rows):
    print("| Bug | What is wrong | Only with | Shown on | Error of the logits | `verify` |")
    print("|---" * 6 + "|")
    for bug, effect, plain in rows:
        error = f"{effect['error']:.2g}".replace("inf", "NaN logits") if effect else ""
        cells = (f"`{bug.name}`", bug.what, bug.only, describe(bug.work), error, _cell(plain))
        print(f"| {' | '.join(cells)} |")
    print()


def bugs(folder, arguments=()):
    options = _parser().parse_args(arguments)
    chosen = [bug for name, bug in table.BUGS.items() if any(fnmatch(name, pattern) for pattern in options.bugs)]
    if not chosen:
        sys.exit(f"no bug has such a name; choose from {', '.join(table.BUGS)}")
    benchmark = Benchmark(options, folder)
    rows = [(bug, benchmark.effect(bug), benchmark.verify(bug)) for bug in chosen]
    _print_table(rows)
    if "logits" in options.parts:
        changed = {bug.name: effect["error"] >= SMALLEST_ERROR for bug, effect, _ in rows}
        yield all_of(f"bugs that change the logits by {SMALLEST_ERROR} or more", changed)
        controls = {control.name: benchmark.effect(control) for control in CONTROLS}
        same = {name: effect["dispatches"] and not effect["error"] for name, effect in controls.items()}
        yield all_of("controls with no bug that change nothing", same)
    if "verify" in options.parts:
        yield all_of("bugs that verify catches", {bug.name: _caught(plain) for bug, _, plain in rows})
    if "healthy" in options.parts:
        runs = [benchmark.healthy(index) for index in range(options.healthy_runs)]
        title = f"healthy runs that pass, on {1 + len(options.other_mesa)} Mesa versions"
        yield all_of(title, {run["id"]: _passed(run) for run in runs})


def _parser():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.driver_bugs", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="what to measure; the table also shows what is stored")
    add("--bugs", nargs="+", default=["*"], metavar="NAME", help="names, or patterns such as 'rope-*'")
    add("--bin-dir", type=Path, help="binaries in place of the default pin's, with llama-server and llama-quantize")
    add("--results", type=Path, default=ROOT / "logs/driver-bugs", help="where results, records and models are kept")
    add("--blocks", type=int, default=2, metavar="N", help="how many of SmolLM2's 30 blocks go on the device")
    add("--keep", action="store_true", help="after a change to the harness, repeat only the runs that missed a target")
    add("--other-mesa", type=Path, nargs="+", default=[], metavar="ICD", help="another lavapipe's lvp_icd*.json")
    add("--healthy-runs", type=int, default=4, metavar="N")
    return parser


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        held = list(bugs(Path(scratch), sys.argv[1:]))
    sys.exit(not all(held))
