"""What the benchmarks share."""

import json
import subprocess
import sys
import time

from harness import load_recipe
from harness.builds.source import ensure_source
from harness.system.progress import Progress

COMMAND = [sys.executable, "-m", "harness"]


def harness(folder, *args, env=None):
    """Run a command with --json in `folder`, and return what it printed."""
    done = subprocess.run([*COMMAND, *map(str, args), "--json"], cwd=folder, env=env, capture_output=True, check=False)
    if done.returncode not in (0, 1, 4):
        sys.exit(done.stderr.decode())
    return json.loads(done.stdout)


def smollm2(folder):
    model = load_recipe("smollm2").model
    return harness(folder, "model", f"hf:{model.hf}@{model.revision}", "--quantize", model.quantize)["path"]


def source_tree():
    return ensure_source(load_recipe("cpu").source, Progress())


def timed(function, *args, **keywords):
    started = time.perf_counter()
    result = function(*args, **keywords)
    return time.perf_counter() - started, result


def peak_megabytes(argv):
    """Through a small parent, since a child starts with the peak of the process that forked it."""
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], capture_output=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    peak = int(subprocess.check_output([sys.executable, "-c", script, *map(str, argv)]))
    return peak * (1 if sys.platform == "darwin" else 1024) / 1e6


def report(name, found, target, holds):
    print(f"{'ok    ' if holds else 'MISSED'}  {name}: {found} (target: {target})", flush=True)
    return holds


def all_of(title, held):
    """`held` maps each name to whether it met the target."""
    missed = [name for name, holds in held.items() if not holds]
    found = f"{len(held) - len(missed)} of {len(held)}" + (f"; not {', '.join(missed)}" if missed else "")
    return report(title, found, "all", not missed)
