"""A cached build, after the headers and libraries of an SDK have changed."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import load_recipe
from harness.builds.cached_build import built
from harness.system.progress import SILENT
from tests.support.project import CMAKE


def install_header(sdk, number):
    (sdk / "sdk.h").write_text(f"#define OF_THE_HEADER {number}\n")
    os.utime(sdk / "sdk.h", (number, number))


def install_library(sdk, number):
    (sdk / "sdk.c").write_text(f"int of_the_library(void) {{ return {number}; }}\n")
    subprocess.run("cc -fPIC -c sdk.c && ar rcs libsdk.a sdk.o", shell=True, cwd=sdk, check=True)
    os.utime(sdk / "libsdk.a", (number, number))


@pytest.fixture
def sdk(tmp_path):
    (folder := tmp_path / "an sdk 1").mkdir()
    install_header(folder, 1)
    install_library(folder, 10)
    (link := tmp_path / "the sdk").symlink_to(folder)
    return link


@pytest.fixture
def build(project, sdk, tmp_path, monkeypatch):
    """Return whether the build was reused, the sum of the SDK's numbers in it, and its folder."""
    uses = f'target_include_directories(llama SYSTEM PRIVATE "{sdk}")\n'
    uses += f'target_link_libraries(llama PRIVATE "{sdk}/libsdk.a")\n'
    code = "#include <sdk.h>\nint of_the_library(void);\nint answer(void) { return OF_THE_HEADER + of_the_library(); }"
    project.commit({"CMakeLists.txt": CMAKE + uses, "llama.c": code})
    monkeypatch.setenv("CCACHE_DIR", str(tmp_path / "ccache"))
    monkeypatch.setenv("CCACHE_SLOPPINESS", "system_headers,include_file_ctime,include_file_mtime")
    recipe = load_recipe(pin=project.head, source=project.path)

    def run():
        with built(recipe, [], tmp_path, SILENT) as binaries:
            status = subprocess.run([binaries.path("llama-cli")], check=False).returncode
            return binaries.build.reused, status, Path(binaries.build.bin_dir).parents[1]

    return run


def test_an_upgrade_with_an_old_time_and_the_same_size_is_built(build, sdk, tmp_path):
    assert [build()[:2], build()[:2]] == [(False, 11), (True, 11)]
    install_header(sdk, 2)
    assert build()[:2] == (False, 12)
    install_library(sdk, 20)
    assert build()[:2] == (False, 22)
    install_header(other := shutil.copytree(sdk, tmp_path / "an sdk 2"), 3)
    sdk.unlink()
    sdk.symlink_to(other)
    assert [build()[:2], build()[:2]] == [(False, 23), (True, 23)]


def test_a_sloppy_ccache_gives_a_new_folder_no_stale_object(build, sdk):
    shutil.rmtree(build()[2])
    install_header(sdk, 2)
    assert build()[:2] == (False, 12)


def test_a_folder_without_the_list_gets_one_and_compiles_nothing(build, sdk, tmp_path):
    folder = build()[2]
    listed = (folder / "outside.json").read_text()
    assert ("sdk.h" in listed, "llama.c" in listed) == (True, False)
    (folder / "outside.json").unlink()
    (tmp_path / "build.log").unlink()
    assert [build()[:2], build()[:2]] == [(False, 11), (True, 11)]
    assert "no work to do" in (tmp_path / "build.log").read_text()
    assert (folder / "outside.json").read_text() == listed
