"""Which planted driver bugs `verify` catches, and how often it fails a healthy driver.

Each result is stored as it comes, and is measured again only when something that it depends on has changed.
"""

import argparse
import hashlib
import itertools
import json
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.bug_effects import Probe, describe
from benchmarks.common import harness, report
from harness.system.files import write_text
from tests.support.broken_driver import bugs as table
from tests.support.broken_driver import planted
from tests.support.command import ROOT

PARTS = ("logits", "verify", "healthy")
# Far above the rounding of 32-bit floats. The controls show that a run with no bug gives exactly 0.
SMALLEST_ERROR = 1e-6
# The same run would give the same result, so healthy runs differ in what they make the driver do.
HEALTHY = [
    [f"run.flash_attention={flash}", f"run.micro_batch={batch}", *variable]
    for batch, variable, flash in itertools.product(
        (512, 256, 128, 64, 32),
        ([], ["run.env.GGML_VK_DISABLE_FUSION=1"], ["run.env.GGML_VK_DISABLE_F16=1"]),
        ("on", "off"),
    )
]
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
        self.flags = ["--bin-dir", options.bin_dir.resolve()] if options.bin_dir else []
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

    def verify(self, bug, *deep):
        inputs = (self.shim, bug.kernels, bug.when, bug.shader, bug.dispatch)
        name = f"{'deep' if deep else 'plain'}-{bug.name}"

        def as_promised(result):
            return _caught(result) or (bug.only and not deep)

        return self._verdict(
            "verify", name, inputs, lambda: [*deep, "--set", planted(bug.name, self.folder)], as_promised
        )

    def row(self, bug):
        effect, plain = self.effect(bug), self.verify(bug)
        return bug, effect, plain, self.verify(bug, "--deep") if plain and not _caught(plain) else None

    def healthy(self, index):
        """Runs alternate between the drivers."""
        drivers = [[], *([f"run.env.VK_DRIVER_FILES={path.resolve()}"] for path in self.options.other_mesa)]
        turn, driver = divmod(index, len(drivers))
        flags = [f"--set={setting}" for setting in HEALTHY[turn % len(HEALTHY)] + drivers[driver]]
        flags += ["--deep"] * (turn % self.options.deep_every == 0)
        result = self._verdict("healthy", f"healthy-{index}", flags, lambda: flags, _passed)
        return result and {**result, "deep": "--deep" in flags}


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
    print("| Bug | What is wrong | Only with | Shown on | Error of the logits | `verify` | `--deep` |")
    print("|---" * 7 + "|")
    for bug, effect, plain, deep in rows:
        error = f"{effect['error']:.2g}".replace("inf", "NaN logits") if effect else ""
        cells = (f"`{bug.name}`", bug.what, bug.only, describe(bug.work), error, _cell(plain), _cell(deep))
        print(f"| {' | '.join(cells)} |")
    print()


def _all_of(title, held):
    """`held` maps each name to whether it met the target."""
    missed = [name for name, holds in held.items() if not holds]
    found = f"{len(held) - len(missed)} of {len(held)}" + (f"; not {', '.join(missed)}" if missed else "")
    return report(title, found, "all", not missed)


def bugs(folder, arguments=()):
    options = _parser().parse_args(arguments)
    chosen = [bug for name, bug in table.BUGS.items() if any(fnmatch(name, pattern) for pattern in options.bugs)]
    if not chosen:
        sys.exit(f"no bug has such a name; choose from {', '.join(table.BUGS)}")
    benchmark = Benchmark(options, folder)
    rows = [benchmark.row(bug) for bug in chosen]
    _print_table(rows)
    if "logits" in options.parts:
        changed = {bug.name: effect["error"] >= SMALLEST_ERROR for bug, effect, _, _ in rows}
        yield _all_of(f"bugs that change the logits by {SMALLEST_ERROR} or more", changed)
        controls = {control.name: benchmark.effect(control) for control in CONTROLS}
        same = {name: effect["dispatches"] and not effect["error"] for name, effect in controls.items()}
        yield _all_of("controls with no bug that change nothing", same)
    if "verify" in options.parts:
        general = {bug.name: _caught(plain) for bug, _, plain, _ in rows if not bug.only}
        yield _all_of("bugs of any size and type that verify catches", general)
        either = {bug.name: _caught(plain) or _caught(deep) for bug, _, plain, deep in rows}
        yield _all_of("bugs that verify --deep catches", either)
    if "healthy" in options.parts:
        runs = [benchmark.healthy(index) for index in range(options.healthy_runs)]
        title = f"healthy runs that pass ({sum(run['deep'] for run in runs)} with --deep, "
        title += f"on {1 + len(options.other_mesa)} Mesa versions)"
        yield _all_of(title, {run["id"]: _passed(run) for run in runs})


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
    add("--healthy-runs", type=int, default=50, metavar="N")
    add("--deep-every", type=int, default=1, metavar="N", help="give --deep only to every Nth healthy run")
    return parser


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        held = list(bugs(Path(scratch), sys.argv[1:]))
    sys.exit(not all(held))
