"""A compiler that loses the AMX tile configuration. Headers stand in for GCC's, so any GCC for x86-64 will do."""

import platform
import subprocess
from pathlib import Path

import pytest

from tests.support.project import CMAKE

HEADER = """\
#define _tile_loadconfig _tile_loadconfig_of_this_host
#include_next <amxtileintrin.h>
#undef _tile_loadconfig
__attribute__((always_inline)) inline void _tile_loadconfig(const void *config) {
    __asm__ volatile("ldtilecfg %%0" : : "m"(*(const char(*)[%d])config));
}
"""
KERNEL = """\
#include <immintrin.h>
void configure() {
    alignas(64) char config[64] = {1};
    __builtin_memcpy(config + 48, "\\10\\10\\20\\20\\20\\20\\20\\20", 8);
    _tile_loadconfig(config);
}
"""
ROWS = bytes([8, 8, 16, 16, 16, 16, 16, 16])


@pytest.fixture
def build(harness, project, tmp_path):
    if platform.machine() != "x86_64" or b"Free Software" not in subprocess.check_output(["c++", "--version"]):
        pytest.skip("the defect is in GCC for x86-64")
    target = "enable_language(CXX)\nadd_library(ggml-cpu SHARED ggml/src/ggml-cpu/amx/mmq.cpp)\n"
    target += "target_compile_options(ggml-cpu PRIVATE -mamx-tile)\nadd_dependencies(llama ggml-cpu)\n"
    (project.path / "ggml/src/ggml-cpu").mkdir(parents=True)
    project.commit({"CMakeLists.txt": CMAKE + target, "ggml/src/ggml-cpu/amx/mmq.cpp": KERNEL, "own.cmake": ""})

    def run(bytes_read, setting, code=0):
        if not (folder := tmp_path / f"headers-{bytes_read}").exists():  # a header that is written again is an upgrade
            folder.mkdir()
            (folder / "amxtileintrin.h").write_text(HEADER % bytes_read)
        return harness("build", "cpu", *project.flags, f"--set={setting.format(folder)}", "--json", code=code)

    return run


@pytest.mark.parametrize(("bytes_read", "corrections"), [(8, 1), (64, 0)])
def test_the_configuration_is_stored_and_a_correction_is_told(build, bytes_read, corrections):
    first, again = (build(bytes_read, "build.env.CPLUS_INCLUDE_PATH={}").json for _ in range(2))
    assert ROWS in Path(first["build"]["bin_dir"], "libggml-cpu.so").read_bytes()
    assert sum("_tile_loadconfig" in notice for notice in first["notices"]) == corrections
    assert [len(each["build"]["corrections"]) for each in (first, again)] == [corrections] * 2
    assert again["build"]["reused"]


def test_a_defect_that_stays_fails_the_build(build):
    failure = build(8, "build.options.CMAKE_CXX_FLAGS=-I{}", code=1).failure
    assert (failure["class"], "could not correct" in failure["summary"]) == ("build-environment", True)


def test_a_toolchain_file_may_be_named_from_the_source(build):
    build(64, "build.options.CMAKE_TOOLCHAIN_FILE=own.cmake")
