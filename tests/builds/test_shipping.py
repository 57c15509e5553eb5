"""Targets, patches and licences in a pack, on the tiny project."""

import hashlib
import tarfile
from pathlib import Path

import pytest

from harness import load_recipe
from harness.builds.host_needs import needs_of
from harness.parsers.cpu_features import features_in_macros
from tests.support.command import need_linux

ADDS_A_FILE = "--- /dev/null\n+++ b/NOTE\n@@ -0,0 +1 @@\n+{}\n"
PATCHED = "--set=source.patches=[a.patch]"


def test_a_pack_holds_its_targets_and_the_licence(harness, runnable_project):
    runnable_project.commit({"LICENSE": "MIT"})
    flags = (*runnable_project.flags, "--set=build.targets=[llama-server, llama-bench]")
    built = harness("build", "cpu", *flags, "--export", "p.tar.gz", "--json", code=0)
    with tarfile.open("p.tar.gz") as pack:
        names = {name for name in pack.getnames() if name.startswith(("bin/llama", "LIC"))}
    assert names == {"LICENSE", "bin/llama-server", "bin/llama-bench"}
    assert built.json["artifact"]["sha256"] == hashlib.sha256(Path("p.tar.gz").read_bytes()).hexdigest()
    assert harness.audit(built) == ("sound", "pass")
    misspelt = harness("build", "cpu", *runnable_project.flags, "--set=build.targets=[llama-cli, llama-bnch]", code=1)
    assert "llama-bench" in misspelt.stdout


def test_a_patched_build_is_never_the_plain_commit(harness, runnable_project):
    flags = runnable_project.flags
    Path("a.patch").write_bytes(b"\xef\xbb\xbf" + ADDS_A_FILE.format(1).replace("\n", "\r\n").encode())
    first = harness("build", "cpu", *flags, PATCHED, "--export", "p.tar.gz", "--json", code=0).json
    assert (Path(first["build"]["bin_dir"]) / "../../source/NOTE").read_bytes() == b"1\n"
    assert (
        harness.verify(*flags, "--bin-dir", "p.tar.gz", code=0).json["source"]["patches"] == first["source"]["patches"]
    )
    for cell, code in (("{recipe: cpu}", 1), ("{recipe: cpu, set: ['source.patches=[a.patch]']}", 0)):
        Path("m.yaml").write_text(f"include: [{cell}]")
        harness("gate", "m.yaml", "--pin", runnable_project.head, code=code)
    assert "+patched" in harness("report", code=0).stdout

    Path("a.patch").write_text(ADDS_A_FILE.format(2))
    harness("gate", "m.yaml", "--pin", runnable_project.head, code=1)
    assert "other patches" in harness.verify(*flags, PATCHED, "--bin-dir", "p.tar.gz", code=1).failure["summary"]
    assert not harness("build", "cpu", *flags, PATCHED, "--json", code=0).json["build"]["reused"]


@pytest.mark.parametrize("text", ["", "--- a/absent\n+++ b/absent\n@@ -1 +1 @@\n-a\n+b\n", None])
def test_a_patch_that_does_not_apply(harness, project, text):
    if text is not None:
        Path("a.patch").write_text(text)
    failure = harness("build", "cpu", *project.flags, PATCHED, "--json", code=1).failure
    assert (failure["class"], "a.patch" in failure["summary"]) == ("source", True)


def test_another_pin_keeps_the_patches(tmp_path):
    Path("r.yaml").write_text("backend: cpu\nsource: {pin: default, patches: a.patch}")
    assert load_recipe("r.yaml", pin="v0.7.0").source.patches == (str(tmp_path / "a.patch"),)


def test_what_a_program_needs(stand_ins):
    need_linux("only ELF files are read")
    needs = needs_of([stand_ins.bin_dir / "llama-cli"])
    assert ("libc.so.6" in needs.libraries, needs.glibc.startswith("2."), needs.glibcxx) == (True, True, None)
    assert needs_of([Path(__file__)]) is None


def test_cpu_features_by_the_compilers_macros():
    assert features_in_macros("#define __AVX2__ 1\n#define __AVX512F__ 1\n#define __x86_64__ 1\n") == ("AVX2", "AVX512")
