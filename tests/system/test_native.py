"""Building the preloaded libraries, and the tracer in programs that it cannot trace."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.builds.host_needs import needs_of
from harness.observers.tracer import tracing
from harness.schema.build import as_numbers
from harness.system import native
from tests.support.command import ROOT, need, need_linux

# Its tensors have a field more than ggml's, as they had until October 2024.
OTHER_GGML = """\
#include <stdint.h>
#include <stdlib.h>
struct tensor { int type, backend; void *buffer, *more; int64_t ne[4]; char rest[400]; };
void *make(void) { return calloc(1, sizeof(struct tensor)); }
size_t ggml_tensor_overhead(void) { return sizeof(struct tensor); }
void *ggml_init(void) { return make(); }
void ggml_free(void) {}
void *ggml_new_tensor_4d(void) { return make(); }
void *ggml_add(void) { return make(); }
void *ggml_view_1d(void) { return make(); }
char *ggml_get_name(struct tensor *t) { return t->rest + 300; }
void *ggml_get_data(void) { return 0; }
char *ggml_op_name(void) { return "ADD"; }
char *ggml_op_desc(void) { return "ADD"; }
static int calls;
int ggml_backend_sched_graph_compute_async(void *scheduler, void *graph) { return calls += STEP, 0; }
int compute(void) { ggml_backend_sched_graph_compute_async(0, 0); return calls; }
"""
USE_BOTH = """\
import ctypes
one, two = ctypes.CDLL("./1.so"), ctypes.CDLL("./2.so", ctypes.RTLD_GLOBAL)
print(one.compute(), two.compute(), one.compute())
"""


def test_two_copies_of_a_ggml_with_an_unknown_layout_run_unchanged(tmp_path):
    need_linux("the libraries are built with Linux's flags")
    (tmp_path / "ggml.c").write_text(OTHER_GGML)
    for step in (1, 2):
        subprocess.run([need("cc"), "-shared", "-fPIC", f"-DSTEP={step}", "ggml.c", "-o", f"{step}.so"], check=True)
    with tracing("run") as tracer:
        printed = subprocess.check_output([sys.executable, "-S", "-c", USE_BOTH], env=tracer.environment(os.environ))
        tracer.read()
        assert (printed, "unknown layout" in tracer.why_incomplete()) == (b"1 2 2\n", True)


@pytest.mark.parametrize(("name", "function"), [("trace", "gguf_init_from_buffer"), ("probe", "llama_process")])
def test_a_call_of_a_function_that_only_the_wrapper_has_names_it(name, function):
    need_linux("dyld wraps only what exists")
    argv = [sys.executable, "-S", "-c", f"import ctypes; ctypes.CDLL(None).{function}(0, 0, 0, 0)"]
    env = native.preloading(native.library(name), os.environ)
    done = subprocess.run(argv, env=env, capture_output=True, text=True, check=False)
    assert (done.returncode, f"lacks {function}," in done.stderr) == (127, True)


def test_a_program_that_the_tracer_does_not_reach():
    with tracing("run") as tracer:
        subprocess.run(["true"], env=tracer.environment(os.environ) | {native.PRELOAD_VARIABLE: ""}, check=True)
        assert "was not loaded" in tracer.why_incomplete()


def test_a_library_is_preloaded_from_any_folder_and_before_the_users(tmp_path):
    need_linux("the system's own programs refuse preloading")
    (folder := tmp_path / "a b:$LIB").mkdir()
    library = Path(shutil.copy(native.library("trace"), folder))
    env = native.preloading(library, {"LD_PRELOAD": "libm.so.6"})
    done = subprocess.run([need("cat"), "/proc/self/maps"], env=env, capture_output=True, text=True, check=True)
    assert (str(library) in done.stdout, "libm.so.6" in done.stdout, done.stderr) == (True, True, "")


@pytest.mark.parametrize("compiler", ["/no/such/cc", "false"])
def test_without_a_working_compiler_the_reason_is_installed(tmp_path, compiler):
    cmake, env = Path(sys.executable).with_name("cmake"), os.environ | {"CC": compiler}
    subprocess.run([cmake, "-S", ROOT, "-B", "build"], env=env, check=True, capture_output=True)
    subprocess.run([cmake, "--install", "build", "--prefix", tmp_path], check=True, capture_output=True)
    assert (tmp_path / "harness/native/trace.missing").read_text() == "no working C compiler was found\n"


def test_an_error_of_the_linker_does_not_fail_the_install(tmp_path):
    (compiler := tmp_path / "cc").write_text(
        '#!/bin/sh\ncase "$*" in *llama-harness-trace.so*) exit 1 ;; esac\nexec cc "$@"'
    )
    compiler.chmod(0o755)
    cmake, env = Path(sys.executable).with_name("cmake"), os.environ | {"CC": str(compiler)}
    for args in (["-S", ROOT, "-B", "build"], ["--build", "build"], ["--install", "build", "--prefix", tmp_path]):
        subprocess.run([cmake, *args], env=env, check=True, capture_output=True)
    installed = sorted(path.name for path in (tmp_path / "harness/native").iterdir())
    assert installed == ["llama-harness-probe.so", "trace.missing"]


@pytest.mark.parametrize("name", ["trace", "probe"])
def test_a_library_needs_no_recent_glibc(name):
    need_linux("only Linux has glibc")
    assert as_numbers(needs_of([native.library(name)]).glibc or "0.0") <= as_numbers("2.17")


STARTS = """\
import os, sys
env = {"DYLD_INSERT_LIBRARIES": "tracer", "OTHER": "kept"}
os.waitpid(os.posix_spawn(sys.argv[1], sys.argv[1:], env), 0)
os.execve(sys.argv[1], sys.argv[1:], env)
"""


@pytest.mark.parametrize(
    ("program", "is_the_systems"), [("/usr/bin/env", True), ("./link", True), ("./script", True), ("./own", False)]
)
def test_the_rule_for_macos_keeps_the_tracer_from_the_systems_programs(tmp_path, program, is_the_systems):
    need_linux("the library is built with Linux's flags")
    sources = [ROOT / "native" / name for name in ("trace_children.c", "ggml_layout.c")]
    subprocess.run([need("cc"), "-shared", "-fPIC", *sources, "-o", "children.so"], check=True)
    Path("link").symlink_to("/usr/bin/env")
    Path("script").write_text("#! /bin/sh -e\nenv\n")
    Path("script").chmod(0o755)
    shutil.copy("/usr/bin/env", "own")
    env = os.environ | {"LD_PRELOAD": str(tmp_path / "children.so")}
    printed = subprocess.check_output([sys.executable, "-S", "-c", STARTS, program], env=env, text=True)
    assert (printed.count("OTHER=kept"), printed.count("=tracer")) == (2, 0 if is_the_systems else 2)
    assert native.is_the_systems(program) == is_the_systems
