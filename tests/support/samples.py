"""Have a release write the samples of its evidence format.

    python -m tests.support.samples LLAMA_HARNESS BIN_DIR tests/fixtures/formatN

LLAMA_HARNESS is the release's command, in its virtual environment. BIN_DIR is the bin folder of an installed llama.cpp
with shared libraries and Vulkan, such as conda-forge's. The last folder must hold the recipes, pins and matrix.

Records hold paths and the host's name. Run this in an empty /home/user/work with HOME=/home/user, and reach the three
arguments through /home/user too. `unshare --mount --uts` allows that.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from tests.support import model_kinds, models, weights
from tests.support.command import Harness
from tests.support.project import CMAKE, Project
from tests.support.servers import llama_server
from tests.support.stand_ins import StandIns

SHORT = ["--set=run.threads=1", "--set=run.tokens=5"]
SPEEDS = "--set=bench={prefill: {tokens: 4}, decode: {tokens: 4, depths: [0]}, repetitions: 2}"
DECODE = "--set=bench.prefill.depths=[]"
HELD_OUT = "--set=server.held_out={path: held-out.jsonl, expected: 1, tokens: 8}"

# A project that "builds" by copying ready programs, so that their records have a source.
COPYING_CMAKE = """\
foreach(program llama-cli llama-server llama-bench llama-quantize llama-tokenize)
    add_executable(${program} llama.c main.c)
    add_custom_command(TARGET ${program} POST_BUILD
        COMMAND sh ${CMAKE_SOURCE_DIR}/copy.sh ${program} ${CMAKE_SOURCE_DIR})
endforeach()
"""
COPY = r"""
cp {bin}/$1 bin/
mkdir lib 2> /dev/null || exit 0
ln -s {bin}/../lib/*.so* lib/
# The programs must report this project's commit.
theirs=$({bin}/llama-cli --version 2>&1 | sed -n 's/^version.*(\(.*\))/\1/p')
sed -i "s/$theirs/$(git -C $2 rev-parse HEAD | cut -c1-7)/" lib/libllama-common.so.0
cd bin && ln -s ../lib/libggml*.so.0 ../lib/libllama*.so.0 ../lib/libmtmd.so.0 .
"""
# What the release makes of the recipes and the matrix. It leaves out defaults, which a later release may change.
LOAD = """\
import json, pathlib, sys, yaml
from harness import load_recipe
from harness.release.cells import cells_of, read_matrix

def typed(path, loaded):
    keys = set(yaml.safe_load(path.read_text()))
    return loaded.model_dump(mode="json", by_alias=True, include=keys, exclude_unset=True)

folder = pathlib.Path(sys.argv[1])
files = {path.name: typed(path, load_recipe(path)) for path in sorted(folder.glob("recipe*.yaml"))}
matrix = read_matrix(str(folder / "matrix.yaml"))
cells = [cell.id for cell in cells_of(matrix, {"master": "a" * 40})]
print(json.dumps({"recipes": files, "matrix": typed(folder / "matrix.yaml", matrix.matrix), "cells": cells}, indent=1))
"""


class Samples:
    def __init__(self, command, bin_dir):
        self.harness, self.bin_dir = Harness(Path.cwd(), (command,)), bin_dir
        self.python = Path(command).with_name("python")
        self.ready = ["--bin-dir", bin_dir, *SHORT]
        self.folder = Path("samples")
        self.folder.mkdir(exist_ok=True)

    def run(self, name, command, *args, codes=(0,), env=None):
        """Keep the command's record as NAME, and those of the runs that it started as NAME-1 and so on."""
        result = self.harness(command, "--logs", f"logs/{name}", *args, env=env)
        assert result.code in codes, result.stdout + result.stderr
        runs = [path.parent for path in Path("logs", name).glob("*/record.json")]
        runs.sort(key=lambda run: json.loads((run / "record.json").read_text())["started"])
        for number, run in enumerate(runs):
            assert self.harness("audit", run, "--json").json["result"] == "sound"
            shutil.copytree(run, self.folder / (f"{name}-{number}" if number else name))

    def verify(self):
        models.variant(Path("model.gguf"), {"general.name": "A user's model"})
        rows = [{"question": f"Row {number}. Return the word READY.", "answer": "READY"} for number in range(3)]
        Path("held-out.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        self.run("cpu", "verify", "cpu", *self.ready)
        self.run("repeat", "verify", self.folder / "cpu/record.json", "--bin-dir", self.bin_dir)
        self.run("software", "verify", "vulkan-software", *self.ready)
        self.run("fallback", "verify", "vulkan-software", *self.ready, "--set=run.args=[-dev, none]", codes=[1])
        self.run("no-model", "verify", "cpu", *self.ready, "--model", "missing.gguf", codes=[1])
        self.run("served", "verify", "cpu", *self.ready, "--model", "model.gguf", HELD_OUT)
        # This model gives every caller the same answer, so mixed-up slots would not show.
        deep = ["verify", "cpu", *self.ready, "--deep", "--set=server={}"]
        self.run("inconclusive", *deep, "--model", "model.gguf", codes=[4])
        self.run("deep", *deep, "--model", model_kinds.random_llama(Path("random.gguf")))

    def workloads(self):
        self.run("embedding", "verify", "cpu", *self.ready, "--model", model_kinds.embedding(Path("embedding.gguf")))
        adapter = f"--set=model.adapters={model_kinds.adapter(Path('adapter.gguf'))}"
        self.run("adapter", "verify", "cpu", *self.ready, "--model", "model.gguf", adapter)

    def originals(self):
        """The converter and transformers are stand-ins, and that tokenizer is not the canary's."""
        (folder := Path("converter").absolute()).mkdir()
        tools, original = weights.StandIns(folder), weights.write_folder(Path("original"))
        converted = Path("model.gguf").absolute()
        env = {"PYTHONPATH": tools.packages, "STAND_IN_CALLS": os.devnull, "STAND_IN_F16": converted}
        verify = ["verify", "cpu", *self.ready, *tools.project.flags]
        self.run("converted", *verify, "--model", original, codes=[1], env=env)
        self.run("original", *verify, "--model", "model.gguf", f"--set=model.original={original}", codes=[1], env=env)

    def archive(self):
        libraries = self.bin_dir.parent / "lib"
        with tarfile.open("llama.tar", "w", dereference=True) as archive:
            archive.add(self.bin_dir / "llama-cli", "bin/llama-cli")
            for name in ("ggml", "llama", "mtmd"):
                for path in libraries.glob(f"lib{name}*.so.0"):
                    archive.add(path, f"lib/{path.name}")
        others = f"--set=run.env.LD_LIBRARY_PATH={libraries}"
        self.run("archive", "verify", "cpu", "--bin-dir", "llama.tar", *SHORT, others)

    def speeds(self):
        self.run("bench", "bench", "cpu", *self.ready, SPEEDS, "--sweep", "flash_attention=on,off")
        load = "--set=bench.server={callers: [1, 2], prompt_tokens: 8, tokens: 4}"
        self.run("bench-server", "bench", "cpu", *self.ready, SPEEDS, load)
        self.run("tune", "tune", "cpu", *self.ready, SPEEDS, "--budget", 5, codes=[0, 4])
        sides = ["cpu", "cpu", "--set-b=run.flash_attention=off", "--rounds", 6]
        self.run("compare", "compare", *sides, *self.ready, SPEEDS, DECODE, codes=[0, 1, 4])

    def other_programs(self):
        model, log = Path("model.gguf").absolute(), Path("server.log")
        with llama_server(self.bin_dir, model, log, "-t", "1", "-dev", "none") as url:
            self.run("check-server", "check-server", url, "--model", model, "--log", log, "--expect", "none")
        program = [self.bin_dir / "llama-completion", "-m", model, "-t", 1, "-n", 4, "-no-cnv", "-p", "Hello"]
        self.run("watch", "watch", "--expect", "none", "--", *program)
        self.run("watch-fail", "watch", "--expect", "full", "--", *program, codes=[1])

    def pack_and_bisect(self):
        project = Project(Path("small").absolute())
        self.run("build", "build", "cpu", *project.flags, "--export", self.folder / "pack.tar.gz")
        good = project.head
        for text in ("int answer(void) { return 1; }", "?"):
            project.commit({"llama.c": text})
        self.run("bisect", "bisect", "--good", good, "--bad", "master", "--on", "build", "--source", project.path)

    def from_pack(self):
        project = Project(Path("replaying").absolute())
        project.commit(StandIns(Path("stand-ins").absolute()).build().sources())
        self.harness("build", "cpu", *project.flags, "--export", "stand-ins.tar.gz", code=0)
        self.run("from-pack", "verify", "cpu", "--pin", project.head, "--bin-dir", "stand-ins.tar.gz")

    def signed_cell(self):
        project = Project(Path("copying").absolute())
        cmake = CMAKE[: CMAKE.index("add_library")] + COPYING_CMAKE
        project.commit({"CMakeLists.txt": cmake, "copy.sh": COPY.format(bin=self.bin_dir)})
        cell = {"recipe": "cpu", "pin": project.head, "name": "lab", "set": ["run.threads=1", "run.tokens=5"]}
        Path("nightly.yaml").write_text(json.dumps({"source": str(project.path), "include": [cell]}))
        self.run("cell", "matrix", "nightly.yaml", "--only", "lab")
        subprocess.run(["openssl", "genpkey", "-algorithm", "ed25519", "-out", "key.pem"], check=True)
        subprocess.run(["openssl", "pkey", "-in", "key.pem", "-pubout", "-out", self.folder / "key.pub"], check=True)
        self.harness("attest", self.folder / "cell", self.folder / "build", "--key", "key.pem", code=0)

    def loaded(self, fixtures):
        text = subprocess.check_output([self.python, "-c", LOAD, fixtures], text=True)
        (fixtures / "loaded.json").write_text(text.replace(str(fixtures), "FOLDER"))

    def store(self, fixtures):
        names = sorted(path.name for path in self.folder.iterdir())
        archive = fixtures / "kinds.tar.xz"
        subprocess.run(["tar", "--numeric-owner", "-cJf", archive, *names], cwd=self.folder, check=True)


def main(command, bin_dir, fixtures):
    samples = Samples(command, bin_dir)
    samples.loaded(fixtures)
    samples.verify()
    samples.workloads()
    samples.originals()
    samples.archive()
    samples.speeds()
    samples.other_programs()
    samples.pack_and_bisect()
    samples.from_pack()
    samples.signed_cell()
    samples.store(fixtures)


if __name__ == "__main__":
    main(*(Path(arg).absolute() for arg in sys.argv[1:]))
