"""Archives and folders as subjects, and how the gate, the audit and the reports tell them apart. On stand-ins."""

import base64
import hashlib
import json
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from harness import HarnessError, load_recipe
from harness.features.artifacts import unpacked
from harness.system import tar_files, zip_files
from harness.system.progress import SILENT
from tests.support.command import ONE_SPEED_TEST, need
from tests.support.stand_ins import NO_ARITHMETIC


def sha256(name):
    return hashlib.sha256(Path(name).read_bytes()).hexdigest()


@pytest.fixture
def archive(stand_ins, tmp_path):
    def make(name="llama.zip", inner="build/bin", note="1"):
        shutil.copytree(stand_ins.bin_dir, (root := tmp_path / f"tree-{name}-{note}") / inner, dirs_exist_ok=True)
        (root / "README").write_text(note)
        kind = {"zip": "zip", "gz": "gztar", "xz": "xztar"}[name.rpartition(".")[2]]
        return Path(shutil.make_archive(tmp_path / "made", kind, root)).replace(name)

    return make


@pytest.mark.parametrize(("name", "inner"), [("a.zip", "llama-b1"), ("a.tar.gz", "."), ("A.tar.xz", "usr/local/bin")])
def test_an_ordinary_archive(harness, archive, name, inner):
    result = harness.verify("--bin-dir", archive(name, inner), code=0)
    assert (result.json["artifact"]["sha256"], result.json["source"]) == (sha256(name), None)
    assert harness.audit(result) == ("sound", "pass")


def test_an_edit_of_the_unpacked_files_is_undone(harness, archive):
    program = Path(harness.verify("--bin-dir", archive(), code=0).json["run"]["argv"][0])
    program.write_bytes(program.read_bytes() + b"x")
    again = harness.verify("--bin-dir", "llama.zip", code=0).json
    assert again["build"]["files"]["llama-cli"] == sha256(program)
    assert not program.read_bytes().endswith(b"x")


def test_a_server_that_cannot_start_fails_beside_a_sound_llama_cli(harness, stand_ins, tmp_path):
    server = shutil.copytree(stand_ins.bin_dir, tmp_path / "bin") / "llama-server"
    server.write_bytes(server.read_bytes()[:4096])
    result = harness.verify("--bin-dir", shutil.make_archive("cut", "zip", tmp_path, "bin"), code=1)
    assert "llama-server does not start" in result.failure["summary"]


def test_an_archive_with_two_sets_of_programs_is_ambiguous(harness, archive):
    archive(inner="cpu")
    assert "cpu/ and cuda/" in harness.verify("--bin-dir", archive(inner="cuda"), code=1).failure["summary"]


def test_a_recipes_hash_is_enforced(harness, archive):
    Path("r.yaml").write_text(
        f"{NO_ARITHMETIC}backend: cpu\nartifact: {{bin_dir: {archive()}, sha256: {sha256('llama.zip')}}}"
    )
    harness.verify("r.yaml", code=0)
    archive(note="2")
    result = harness.verify("r.yaml", code=1)
    assert (result.check("artifact")["status"], result.json["run"]) == ("fail", None)


def statuses(harness, code):
    return {
        each["id"]: (each["status"], each["reason"])
        for each in harness("gate", "m.yaml", "--json", code=code).json["cells"]
    }


def test_the_gate_goes_by_the_hash(harness, archive):
    Path("m.yaml").write_text("recipes: [cpu]\ninclude: [{recipe: cpu, artifact: {bin_dir: llama.zip}}]")
    harness.verify("--bin-dir", shutil.copy(archive(), "renamed.zip"), "--pin", "2025-08", code=0)
    found = statuses(harness, 1)
    assert found["cpu@own+llama.zip"][0] == "pass"
    assert found["cpu@own"][0] == "missing"
    archive(note="2")
    assert "another artifact" in statuses(harness, 1)["cpu@own+llama.zip"][1]
    harness("matrix", "m.yaml", "--only", "*llama.zip", code=0)
    digest = sha256("llama.zip")
    Path("llama.zip").unlink()
    assert "not on this host" in statuses(harness, 1)["cpu@own+llama.zip"][1]
    Path("m.yaml").write_text(f"include: [{{recipe: cpu, artifact: {{bin_dir: llama.zip, sha256: '{digest}'}}}}]")
    statuses(harness, 0)
    archive(note="3")
    statuses(harness, 1)


def test_a_later_failure_of_the_same_file_blocks(harness, archive):
    Path("m.yaml").write_text("include: [{recipe: cpu, artifact: {bin_dir: llama.zip}}]")
    runs = [harness.folder(harness.verify("--bin-dir", archive(), code=0))]
    runs.append(harness.folder(harness.verify("--bin-dir", "llama.zip", env={"STAND_IN_REPLY": "NO"}, code=1)))
    assert statuses(harness, 1)["cpu@own+llama.zip"][0] == "fail"
    found = harness("audit", *runs, "--artifact", "llama.zip", "--json", code=1).json
    assert [each["artifact"] for each in found["runs"]] == ["passed", "not passed"]


def test_an_empty_list_of_libraries_is_a_limit_at_the_gate(harness, archive):
    Path("m.yaml").write_text("include: [{recipe: cpu, artifact: {bin_dir: llama.zip}, set: ['expect.libraries=[]']}]")
    harness.verify("--bin-dir", archive(), code=0)
    assert "expect.libraries" in statuses(harness, 1)["cpu@own+llama.zip"][1]
    harness.verify("--bin-dir", "llama.zip", settings=["expect.libraries=[]", "expect.max_glibc=9.0"], code=0)
    statuses(harness, 0)


def test_audit_attest_diff_and_report_name_the_file(harness, archive, canary):
    runs = [
        harness.folder(harness.verify("--bin-dir", archive(name, note=name), code=0)) for name in ("a.zip", "b.zip")
    ]
    harness("audit", *runs, code=0)
    harness("audit", runs[0], "--artifact", "a.zip", code=0)
    harness("audit", runs[0], "--artifact", canary, code=0)
    assert "not the file" in harness("audit", runs[0], "--artifact", "b.zip", code=1).stdout
    built = harness.folder(harness("build", "cpu", "--bin-dir", "a.zip", "--json", code=0))
    harness("audit", built, "--artifact", "a.zip", code=1)
    assert "artifact" in [each["topic"] for each in harness("diff", *runs, "--json", code=0).json["differences"]]
    report = harness("report", code=0).stdout
    assert all(f"{name} ({sha256(name)[:12]})" in report for name in ("a.zip", "b.zip"))
    subprocess.run([need("openssl"), "genpkey", "-algorithm", "ed25519", "-out", "key.pem"], check=True)
    harness("attest", runs[0], "--key", "key.pem", code=0)
    statement = json.loads(base64.b64decode(json.loads((runs[0] / "attestation.intoto.jsonl").read_text())["payload"]))
    assert {sha256("a.zip"), sha256(canary)} <= {each["digest"]["sha256"] for each in statement["subject"]}


def test_tune_writes_a_recipe_for_what_it_tuned(harness, archive):
    harness("tune", "--bin-dir", archive(), ONE_SPEED_TEST, "--output", "tuned.yaml", code=0)
    tuned = yaml.safe_load(Path("tuned.yaml").read_text())
    assert ("source" in tuned, tuned["artifact"]["sha256"]) == (False, sha256("llama.zip"))
    assert harness.verify("tuned.yaml", code=0).json["subject"] == "archive"


def test_repeating_a_record_of_an_artifact_needs_trust(harness, archive):
    folder = harness.folder(harness.verify("--bin-dir", archive(), code=0))
    assert "artifact.bin_dir" in harness("verify", folder, code=2).stderr
    harness("verify", folder, "--trust-record", code=0)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["artifact={}"], "needs `bin_dir`"),
        (["artifact={image: a, wheel: b}"], "needs `bin_dir`"),
        (["artifact.image=a", "run.emulate=Nehalem"], "not in an image"),
        (["bench={}", "run.emulate=Nehalem"], "speed means nothing"),
        (["build.targets=[llama-bench]"], "needs llama-cli or llama-server"),
        (["build.options.GGML_RPC=ON"], "use build.backends"),
        (["build.backends=[rpc]", "build.options.GGML_CUDA=ON"], "second backend"),
        (["build.backends=[rpc]", "build.options.GGML_NATIVE=ON"], "cannot be combined"),
        (["source=v0.7.0", "build.wheel=true"], "sdist"),
    ],
)
def test_what_is_refused(settings, words):
    with pytest.raises(HarnessError, match=words):
        load_recipe(overrides=settings)


@given(
    st.lists(st.tuples(st.text("a./\\", min_size=1, max_size=7), st.none() | st.text("a./", max_size=7)), max_size=4)
)
@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_a_zip_stays_inside_its_folder(tmp_path_factory, members):
    folder = tmp_path_factory.mktemp("zip")
    with zipfile.ZipFile(folder / "a.zip", "w") as opened:
        for name, link in members:
            (member := zipfile.ZipInfo(name)).external_attr = (0o100644 if link is None else 0o120777) << 16
            opened.writestr(member, link or "")
    try:
        zip_files.extract(folder / "a.zip", folder / "out", max_members=9, need_room=lambda size: None)
    except tar_files.ArchiveError:
        assert [each.name for each in folder.iterdir()] == ["a.zip"]
    else:
        assert {each.name for each in folder.iterdir()} == {"a.zip", "out"}
        links = [each for each in (folder / "out").rglob("*") if each.is_symlink() and each.exists()]
        assert all(each.resolve().is_relative_to(folder / "out") for each in links)


def test_an_archive_past_the_limit_is_refused(archive, monkeypatch, tmp_path):
    monkeypatch.setattr(unpacked, "MAX_BYTES", 1000)
    with pytest.raises(HarnessError, match="holds over"):
        unpacked.ArchiveFile.of(archive()).extract(tmp_path / "out", SILENT)
    assert not (tmp_path / "out").exists()


def test_a_library_that_is_shipped_beside_the_programs_is_part_of_a_folder(harness, stand_ins, tmp_path):
    folder, hashes = shutil.copytree(stand_ins.bin_dir, tmp_path / "dist", symlinks=True), set()
    for content in ("one", "other"):
        (folder / "libbundled.so.1").write_text(content)
        hashes.add(harness.verify("cpu", "--bin-dir", folder, code=0).json["artifact"]["sha256"])
    assert len(hashes) == 2


def libraries(name, inner, content="runtime"):
    (folder := Path(f"tree-{name}", inner)).mkdir(parents=True, exist_ok=True)
    (folder / "libcudart.so.12").write_text(content)
    (folder / "README").write_text("another")
    return Path(shutil.make_archive(name, "gztar", f"tree-{name}"))


@pytest.mark.parametrize(("inner", "place"), [("cudart-b1", "."), (".", "."), ("build/lib", "../lib")])
def test_a_further_archive_goes_beside_the_programs_or_into_their_tree(harness, archive, inner, place):
    record = harness.verify("--bin-dir", libraries("cudart", inner), "--bin-dir", archive(), code=0).json
    assert Path(record["build"]["bin_dir"], place, "libcudart.so.12").read_text() == "runtime"
    assert record["artifact"]["parts"] == {name: sha256(name) for name in ("llama.zip", "cudart.tar.gz")}
    listed = "".join(sorted(f"{each}\n" for each in record["artifact"]["parts"].values()))
    assert record["artifact"]["sha256"] == hashlib.sha256(listed.encode()).hexdigest()


def test_several_archives_count_only_together(harness, archive):
    Path("m.yaml").write_text("include: [{recipe: cpu, artifact: {bin_dir: [llama.zip, cudart.tar.gz]}}]")
    runtime = libraries("cudart", "cudart-b1")
    harness.verify("--bin-dir", archive(), code=0)
    statuses(harness, 1)
    run = harness.folder(harness.verify("--bin-dir", shutil.copy(runtime, "b.tgz"), "--bin-dir", "llama.zip", code=0))
    statuses(harness, 0)
    assert "only with  llama.zip" in harness("audit", run, "--artifact", runtime, code=0).stdout
    harness("audit", run, "--artifact", "m.yaml", "--artifact", runtime, code=1)
    libraries("cudart", "cudart-b1", "newer")
    statuses(harness, 1)
    harness("audit", run, "--artifact", runtime, code=1)


def test_two_archives_of_one_name_and_a_folder_named_llama(harness, archive):
    Path("other").mkdir()
    twin = shutil.move(libraries("cudart", "llama/deep/lib"), "other/llama.zip")
    record = harness.verify("--bin-dir", archive(), "--bin-dir", twin, code=0).json
    assert len(record["artifact"]["parts"]) == 2
    assert list(Path(record["build"]["bin_dir"]).glob("libcudart*"))


def test_a_llama_that_does_not_start_fails_beside_programs_that_do(harness, stand_ins, tmp_path):
    folder = shutil.copytree(stand_ins.bin_dir, tmp_path / "bin")
    (folder / "llama").write_text("#!/bin/sh\n# Command-line interactive interface, HTTP API server\nexit 1\n")
    (folder / "llama").chmod(0o755)
    assert "llama does not start" in harness.verify("--bin-dir", folder, code=1).failure["summary"]


def test_archives_that_do_not_go_together(harness, archive, stand_ins):
    def said(*paths, code):
        result = harness.verify(*(f"--bin-dir={each}" for each in paths), code=code)
        return result.stderr + result.stdout

    assert "hold llama.cpp's programs" in said(archive(), archive("b.zip", note="2"), code=2)
    assert "Only archives" in said("llama.zip", stand_ins.bin_dir, code=2)
    assert "each has another libcudart" in said("llama.zip", libraries("a", "."), libraries("b", ".", "other"), code=1)


def test_another_projects_llama_is_not_taken_for_the_single_program(harness, stand_ins, tmp_path):
    folder = shutil.copytree(stand_ins.bin_dir, tmp_path / "bin")
    (folder / "llama").write_text("#!/usr/bin/env python3\n")
    assert "llama" not in harness.verify("--bin-dir", folder, code=0).json["build"]["files"]


def test_the_single_program_is_started_with_its_command(harness, stand_ins, tmp_path):
    (program := tmp_path / "bin/llama").parent.mkdir()
    commands = "serve) name=server ;; # HTTP API server\n*) name=$1 ;; # Command-line interactive interface\n"
    program.write_text(f'#!/bin/sh\ncase $1 in\n{commands}esac\nshift; exec {stand_ins.bin_dir}/llama-$name "$@"')
    program.chmod(0o755)
    record = harness.verify("--bin-dir", shutil.make_archive("llama", "zip", program.parent), code=1).json
    assert (record["run"]["argv"][1], record["run"]["reply"], list(record["build"]["files"])) == (
        "cli",
        "READY",
        ["llama"],
    )
    assert "not among this build's hashed files" in record["failure"]["summary"]  # a script stays a wrapper
