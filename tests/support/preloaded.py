"""Build the preloaded libraries with other flags, and run programs with the probe."""

import os
import subprocess
from pathlib import Path

from harness.features.arithmetic import probe as logits
from harness.features.arithmetic.checks.plan import Batch, Chunk
from harness.system import native
from tests.support.command import ROOT, need, need_linux

SOURCES = {"trace": ("trace_output.c", "trace_models.c", "trace_graphs.c"), "probe": ("probe.c",)}
# For small_llama.c: two sequences in one batch, with logits for every other token, and then one more token.
SMALL_REQUEST = logits.Request(
    "123456789", [Batch("both", (Chunk(0, 0, 3), Chunk(1, 0, 2))), Batch("one", (Chunk(1, 2, 3),))], stride=2
)
SMALL_LOGITS = [[1, 0], [3, 20], [5, 11], [6, 21]]


def compile_c(*args):
    need_linux("the flags are Linux's")
    subprocess.run([need("cc"), *args], check=True)


def build_library(name, folder, *flags):
    sources = [ROOT / "native" / each for each in (*SOURCES[name], "ggml_layout.c")]
    usual = ["-shared", "-fPIC", "-fvisibility=hidden", "-fexceptions", "-pthread"]
    compile_c(*usual, *flags, *sources, "-o", path := folder / f"{name}.so")
    return path


def build_small_llama(folder, more, macros, flags=()):
    """Return the program. small_llama.c explains the macros."""
    common = [Path(__file__).with_name("small_llama.c"), f"-DMORE={more}", *(f"-D{each}" for each in macros), *flags]
    compile_c("-shared", "-fPIC", *common, "-o", library := folder / "libsmall.so")
    compile_c("-DPROGRAM", *common, library, "-o", program := folder / "small")
    return program


def run_with_probe(argv, folder, request, library=None, env=None):
    """Return the ended process, and what the probe computed."""
    logits.write_request(folder, request)
    env = native.preloading(library or native.library("probe"), os.environ | (env or {}))
    env[logits.PROBE_VARIABLE] = str(folder)
    done = subprocess.run([*map(str, argv)], env=env, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    return done, logits.read_probe(folder, request)
