"""The soak against a real llama-server: planted faults, and healthy servers."""

import re
import subprocess
from datetime import datetime
from pathlib import Path

from benchmarks.common import all_of, harness, report, smollm2

FAULTS = {
    "leak": ("server.soak.memory", "grows steadily"),
    "slot": ("server.soak", "is not freed"),
    "queue": ("server.soak", "hangs"),
    "crash": ("server.soak", "signal 11"),
    "answer": ("server.soak.answers", "alone, and later"),
}
"""For each fault in server_faults.c, the check that must fail and what it must say."""
HEALTHY = [
    ("canary", "1m", []),
    ("canary", "1m", ["run.slots=1"]),
    ("canary", "1m", ["run.slots=4", "server.args=[--no-kv-unified]"]),
    ("canary", "1m", ["server.args=[--cache-ram, 0]"]),
    ("canary", "1m", ["server.args=[--cache-ram, 4]"]),
    ("canary", "1m", ["server.args=[--no-slots]"]),
    ("canary", "1m", ["server.soak.rate=50", "server.soak.callers=8"]),
    ("smollm2", "4m", []),
    ("smollm2", "4m", ["run.slots=2", "server.args=[-ctk, q8_0]"]),
    ("smollm2", "30m", []),
]


def soak(folder, duration, settings, model="canary", options=()):
    changes = (f"--set={each}" for each in ("witnesses.arithmetic=off", "run.threads=1", *settings))
    return harness(folder, "verify", "cpu", "--model", model, "--soak", duration, *changes, *options)


def planted(folder, fault, after=30):
    """Return the environment of a server that has the fault from its task number `after` on."""
    source, library = Path(__file__).with_name("server_faults.c"), folder / "server_faults.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return {"LD_PRELOAD": str(library), "SOAK_FAULT": fault, "SOAK_FAULT_AFTER": str(after)}


def seconds_to_catch(folder, fault, model="canary", options=()):
    """From the fault's start to the finished record. None if the right check did not fail."""
    settings = [f"run.env.{name}={value}" for name, value in planted(folder, fault).items()]
    settings += ["server.args=[--context-shift]"] * (fault == "slot")
    record, (name, words) = soak(folder, "90s", settings, model, options), FAULTS[fault]
    if not any((c["name"], c["status"]) == (name, "fail") and words in c["detail"] for c in record["checks"]):
        return None
    began = re.search(r"planted fault begins at (\d+)", (folder / "logs" / record["id"] / "server.log").read_text())
    return datetime.fromisoformat(record["finished"]).timestamp() - int(began[1])


def faults(folder):
    for fault in FAULTS:
        seconds = seconds_to_catch(folder, fault)
        found = "not caught" if seconds is None else f"caught after {seconds:.0f} s"
        yield report(f"a soak with the fault `{fault}`", found, "within 60 s", seconds is not None and seconds <= 60)


def healthy(folder):
    models, held = {"canary": "canary", "smollm2": smollm2(folder)}, {}
    for seed, (model, duration, settings) in enumerate(HEALTHY):
        record = soak(folder, duration, [f"run.seed={seed}", *settings], models[model])
        held[" ".join([model, duration, *settings])] = record["verdict"] == "pass"
    yield all_of("healthy soaks that pass", held)
