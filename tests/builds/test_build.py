"""The build stage, with real git, CMake, Ninja and compiler, on a project that builds in a second."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import load_recipe
from harness.builds import cleanup
from harness.builds.cached_build import built
from harness.builds.cmake import job_count
from harness.system import cache, host
from harness.system.progress import SILENT
from tests.support.project import CMAKE


@pytest.fixture
def build(harness, project):
    def run(*settings, code=0, env=None):
        flags = [*project.flags, *(f"--set={setting}" for setting in settings)]
        return harness("build", "cpu", *flags, "--json", env=env, code=code)

    return run


def bin_dir(result):
    return Path(result.json["build"]["bin_dir"])


def test_a_build_reports_what_cmake_did_and_can_be_moved(build, project, tmp_path):
    result = build("build.options.GGML_LTO=yes")
    record = result.json
    assert (record["kind"], record["run"], record["source"]["commit"]) == ("build", None, project.head)
    assert (record["build"]["options"]["GGML_CUDA"], record["build"]["options"]["GGML_LTO"]) == ("OFF", "yes")
    assert "LLAMA_USE_PREBUILT_UI" not in record["build"]["options"]
    assert Path(record["build"]["compilers"]["C"]["path"]).exists()
    assert {name.partition(".")[0] for name in record["build"]["files"]} == {"llama-cli", "libllama"}
    moved = shutil.move(bin_dir(result), tmp_path / "moved")
    subprocess.run([moved / "llama-cli"], check=True)


def test_a_folder_is_reused_only_on_proof(build):
    first = build()
    assert (first.json["build"]["reused"], build().json["build"]["reused"]) == (False, True)
    library = next(bin_dir(first).glob("libllama*"))
    for harm in (
        lambda: library.write_bytes(b"changed"),
        library.unlink,
        (library.parent / "libggml-extra.so").touch,
        (library.parents[2] / "stamp.json").unlink,
    ):
        harm()
        again = build().json["build"]
        assert (again["reused"], again["files"].keys()) == (False, first.json["build"]["files"].keys())


def test_other_inputs_get_another_folder(build, project):
    folders = [build(), build("build.options.GGML_LTO=ON"), build(env={"CFLAGS": "-O1"})]
    project.commit({"a": "b"})
    assert len({*map(bin_dir, folders), bin_dir(build())}) == 4


def test_a_native_build_belongs_to_its_cpu(project, tmp_path, monkeypatch):
    def folder(cpu, native):
        monkeypatch.setattr(host, "cpu_identity", lambda: [cpu])
        recipe = load_recipe(pin=project.head, source=project.path, overrides=[f"build.options.GGML_NATIVE={native}"])
        with built(recipe, [], tmp_path, SILENT) as binaries:
            return binaries.build.bin_dir

    assert folder("one", "ON") != folder("other", "ON")
    assert folder("one", "OFF") == folder("other", "OFF")


def test_a_further_target_is_added_to_the_folder(project, tmp_path):
    recipe = load_recipe(pin=project.head, source=project.path)
    for targets, reused in (([], False), (["llama-other"], False), (["llama-other", "llama-of-a-later-commit"], True)):
        with built(recipe, targets, tmp_path, SILENT) as binaries:
            assert binaries.build.reused == reused
    assert {"llama-cli", "llama-other"} <= set(binaries.build.files)


@pytest.mark.parametrize(
    ("option", "said"),
    [("GGML_TYPO=ON", "ignored GGML_TYPO"), ("LLAMA_CURL=OFF", "ignored LLAMA_CURL"), ("GGML_FORCED=ON", "to 'OFF'")],
)
def test_an_option_without_effect_fails_cold_and_warm(build, option, said):
    build()
    for _ in range(2):
        failure = build(f"build.options.{option}", code=1).failure
        assert failure["class"] == "build-environment"
        assert said in failure["summary"]


def test_a_compile_error_is_cited_and_is_no_models_out_of_memory(build, project):
    project.commit({"llama.c": '#warning "unable to allocate CUDA0 buffer"\nint answer(void) { return nothing; }\n'})
    failure = build(code=1).failure
    assert (failure["class"], failure["evidence"][0]["file"]) == ("build-environment", "build.log")
    assert "llama.c:2" in failure["summary"]


def test_a_failing_compiler(build):
    failure = build(env={"CC": shutil.which("false")}, code=1).failure
    assert (failure["class"], failure["summary"]) == ("build-environment", "the compiler does not work")


@pytest.mark.parametrize("compiler", ["no-such-compiler", "'no-such-compiler"])
def test_no_compiler(build, compiler):
    result = build(env={"CXX": compiler}, code=3)
    assert (result.json["verdict"], result.failure) == ("inconclusive", None)
    assert "no-such-compiler" in result.check("prerequisites")["detail"]


def test_a_tag_that_the_place_lacks_is_not_recorded(build):
    assert build("source.tag=v9").json["source"]["tag"] is None


def test_homebrews_ggml_is_a_package_of_its_own(harness, tmp_path):
    cellar = tmp_path / "Cellar"
    names = ["llama/bin/llama-cli", "llama/lib/libllama.dylib", "ggml/lib/libggml.dylib", "ggml/libexec/libggml-cpu.so"]
    for name in names:
        (cellar / name).parent.mkdir(parents=True, exist_ok=True)
        (cellar / name).write_text(name)
        (cellar / name).chmod(0o755)
    for name in names[:3]:
        link = tmp_path / name.partition("/")[2]
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(cellar / name)
    files = harness("build", "cpu", "--bin-dir", "bin", "--json", code=0).json["build"]["files"]
    assert set(files) == {Path(name).name for name in names}
    assert harness("build", "cuda", "--bin-dir", "bin", "--json", code=1).failure["class"] == "device"


def test_eight_runs_at_once_share_one_build(build, tmp_path):
    with ThreadPoolExecutor(8) as pool:
        records = [result.json for result in pool.map(lambda _: build(), range(8))]
    assert sorted(record["build"]["reused"] for record in records) == [False] + [True] * 7
    assert (len(list(tmp_path.glob("logs/*/record.json"))), len(list(tmp_path.glob("logs/*/build.log")))) == (8, 1)


@pytest.mark.parametrize("character", '";$[\\')
def test_a_cache_path_that_cmake_cannot_take(build, character):
    result = build(env={"LLAMA_HARNESS_CACHE": f"a{character}b"}, code=3)
    assert f"because of the {character!r}" in result.check("prerequisites")["detail"]


def test_any_path_works(harness, project, tmp_path):
    name = 'it\'s a "földer" $HOME;'
    (tmp_path / name).mkdir()
    source = project.path.rename(tmp_path / name / "source")
    flags = ["--pin", project.head, "--source", source, "--logs", f"{name}/logs", "--json"]
    result = harness("build", "cpu", *flags, env={"LLAMA_HARNESS_CACHE": "it's a cäche #1"}, code=0)
    subprocess.run([bin_dir(result) / "llama-cli"], check=True)


def test_jobs_follow_cores_and_memory():
    assert [job_count(16, gib << 30, 2.0) for gib in (1, 9, 128)] == [1, 4, 16]


def test_clean_lists_and_removes_but_never_a_model(harness, build, tmp_path):
    folder = bin_dir(build())
    for place in (folder, folder.parents[1] / "source/models", cache.folder("builds/mine"), cache.folder("models")):
        (place / "mine.gguf").write_text("precious")
    (folder / "sha256-blob").write_bytes(b"GGUF")
    (folder.parents[1] / "source/main.c").write_text("an edit")
    assert "not clean: main.c" in build(code=1).failure["summary"]
    assert [entry["state"] for entry in harness("clean", "--json", code=0).json["entries"]] == ["kept", "kept"]
    with cache.using(folder.parents[1]):
        assert "in use" in harness("clean", "cpu-", code=1).stdout
    assert (folder / "llama-cli").exists()
    harness("clean", "--all", code=0)
    assert harness("clean", "--json").json["entries"] == []
    left = [path.name for path in cache.root().rglob("*") if path.is_file() and path.parent.name != "locks"]
    assert sorted(left) == ["main.c", *["mine.gguf"] * 4, "sha256-blob"]
    harness("clean", "../..", code=2)


def test_an_interrupted_clean_leaves_no_half_of_an_entry(build, harness, monkeypatch):
    def interrupt(folder, keep):
        next(folder.rglob("main.c")).unlink()
        raise KeyboardInterrupt

    build()
    monkeypatch.setattr(cleanup, "_remove", interrupt)
    with pytest.raises(KeyboardInterrupt):
        cleanup.remove(next(each for each in cleanup.entries(str) if each.kind == "source"), set)
    build()
    harness("clean", "--all", code=0)
    assert not list(cache.folder("sources").iterdir())


def test_a_target_that_cmake_lacks_is_named(build, project):
    project.commit({"CMakeLists.txt": f"{CMAKE}target_link_libraries(llama CUDA::cuda_driver)"})
    assert build(code=1).failure["summary"] == "the build links to CUDA::cuda_driver, which CMake did not find"


def test_the_single_program_is_built_by_its_own_name(build, project):
    app = "add_executable(llama-app main.c llama.c)\nset_target_properties(llama-app PROPERTIES OUTPUT_NAME llama)"
    project.commit({"CMakeLists.txt": CMAKE + app})
    assert list(build("build.targets=[llama]").json["build"]["files"]) == ["llama"]
