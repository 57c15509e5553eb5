"""Every command that writes, with the files that it starts from."""

import json
import shutil
import subprocess
import sys
import tarfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field

import yaml

from harness import load_recipe
from harness.models.canary import write_canary
from harness.system.files import sha256
from tests.support import traces
from tests.support.command import ONE_SPEED_TEST, Harness
from tests.support.project import Project
from tests.support.watching import REPLAY


@dataclass(frozen=True)
class Case:
    name: str
    kills: int
    args: list
    """The arguments of `llama-harness`. Paths are relative to the folder of the case, which also holds its cache."""
    before: list = field(default_factory=list)
    """Commands that make the files that it starts from."""
    outputs: dict[str, Callable] = field(default_factory=dict)
    """For each file that it writes outside the logs, a function that reads it and raises if it is cut short."""
    replaces: bool = True
    """Whether it may write over an output that is already there."""
    status: int = 0
    stopped: tuple[int, ...] = (130,)
    """Its exit codes after SIGINT or SIGTERM."""
    user_of_the_cache: list | None = None
    """A command that must pass on what the kills have left in the cache, where the case's own would only remove it."""


def cases(folder, stand_ins, server):
    """`server` is a running stand-in that serves `folder`/canary.gguf."""
    project = Project(folder / "upstream")
    good = project.commit(stand_ins.sources())
    fine = project.commit({"README": "A harmless change"})
    bad = project.commit(stand_ins.sources(reply="WRONG"))
    source, programs = ["--source", project.path], ["--bin-dir", stand_ins.bin_dir]
    built, model = [*source, "--pin", good], folder / "canary.gguf"
    archive = shutil.make_archive(folder / "release", "zip", stand_ins.bin_dir)
    subprocess.run(["openssl", "genpkey", "-algorithm", "ed25519", "-out", key := folder / "key.pem"], check=True)
    (matrix := folder / "matrix.yaml").write_text(f"recipes: [cpu]\npins: ['{good}', '{fine}']\n")
    night, passed = ["matrix", matrix, *source], ["verify", *programs, "--logs", "earlier"]
    speed, table = [*programs, ONE_SPEED_TEST], {"out.csv": lines}
    tuned, bundled = {"tuned.yaml": backend}, ["--have", installed(folder)]
    return [
        Case("verify", 150, ["verify", *built]),
        Case("verify an archive", 100, ["verify", "--bin-dir", archive]),
        Case("verify a server", 50, ["verify", *programs, "--set", "server={}"]),
        Case("build", 100, ["build", "cpu", *built, "--export", "pack.tar.gz"], outputs={"pack.tar.gz": members}),
        Case("model", 60, ["model", "canary", "--output", "out.gguf"], outputs={"out.gguf": sha256}, replaces=False),
        Case("pin", 40, ["pin", "master", *source, "--output", "pin.yaml"], outputs={"pin.yaml": pinned}),
        Case("clean", 50, ["clean", "--all"], [["build", "cpu", *built]], user_of_the_cache=["verify", *built]),
        Case("self-test", 30, ["self-test", "cpu", *programs], status=1),  # a stand-in ignores the damaged canary
        Case("check-server", 50, ["check-server", server.url, "--model", model, "--log", server.log]),
        Case("watch", 60, ["watch", "--", *watched(folder, model)], stopped=(0, 4, 130)),
        Case("bench", 50, ["bench", *speed, "--csv", "out.csv"], outputs=table),
        Case("tune", 20, ["tune", *speed, "--budget", 20, "--output", "tuned.yaml"], outputs=tuned, replaces=False),
        Case(
            "compare",
            30,
            ["compare", "cpu", "cpu", *speed, "--parts=speed", "--rounds", 6, "--csv", "out.csv"],
            outputs=table,
        ),
        Case("bisect", 30, ["bisect", "--good", good, "--bad", bad, *source]),
        Case("matrix", 50, night),
        Case("gate", 40, ["gate", matrix, *source, "--summary", "summary.md"], [night], {"summary.md": last_line}),
        Case("report", 30, ["report", "--logs", "earlier", "--output", "r.html"], [passed], {"r.html": page_end}),
        Case("attest", 50, ["attest", "earlier/*", "--key", key], [passed], {"earlier/*/*.intoto.jsonl": statements}),
        Case("bundle", 10, ["bundle", "cpu", *built, *bundled, "--output", "b.pyz"], outputs={"b.pyz": zipped}),
    ]


def write_model(folder):
    write_canary(path := folder / "canary.gguf")
    return path


def prepare(case, folder, env):
    for args in case.before:
        Harness(folder)(*args, env=env, code=0)


def watched(folder, model):
    weights = {"CPU_Mapped": traces.EMBEDDING + traces.BODY}
    trace = traces.load(weights, model, stat=model.stat()) + traces.graph(traces.product("CPU"), kv="CPU")
    (folder / "replayed").write_text(trace)
    return [sys.executable, "-S", "-c", f"import os; os.chdir({str(folder)!r})\n{REPLAY}import time; time.sleep(0.3)"]


def installed(folder):
    """With this list, a bundle needs no wheel but the harness's own."""
    (path := folder / "installed.txt").write_bytes(subprocess.check_output([sys.executable, "-m", "pip", "list"]))
    return path


def lines(path):
    return path.read_text().count("\n")


def last_line(path):
    return path.read_text().strip().splitlines()[-1].count("|")


def backend(path):
    return load_recipe(path).backend


def members(path):
    with tarfile.open(path) as archive:
        return sorted(name for name in archive.getnames() if not name.endswith(".log"))  # a reused build has no logs


def pinned(path):
    return yaml.safe_load(path.read_text())["commit"]


def page_end(path):
    return path.read_text().split()[-1]


def statements(path):
    return [json.loads(line)["payloadType"] for line in path.read_text().splitlines()]


def zipped(path):
    with zipfile.ZipFile(path) as archive:
        return archive.testzip(), sorted(archive.namelist())
