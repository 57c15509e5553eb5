"""The CPU backend and its variants against the reference. benchmarks/cpu_bugs.py plants more bugs."""

import platform
import re
import shutil
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from tests.records.test_audit_derives_every_check import assert_each_loss_is_found
from tests.support import broken_cpu, model_kinds
from tests.support.command import Harness, need

pytestmark = pytest.mark.real
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the bugs and the variants are those of x86-64")


def with_bug(name, bin_dir, folder, library="libggml-cpu.so"):
    return broken_cpu.planted(broken_cpu.BUGS[name], bin_dir, folder, library)[0]


def test_every_verify_runs_the_cases(harness, cpu_build):
    result = harness.verify("cpu", code=0)
    assert result.check("arithmetic")["detail"].startswith("all 10 cases agree")
    evidence = ["arithmetic.cases.observed.json", "arithmetic-tails-cpu.log", "arithmetic-tails-cpu.observed.json"]
    assert_each_loss_is_found(harness.folder(result), evidence)


@on_x86
@pytest.mark.parametrize("bug", ["iq4_nl-table", "k-scales-mask"])
def test_a_changed_constant_fails_and_its_weight_type_is_named(harness, cpu_build, tmp_path, bug):
    broken = with_bug(bug, cpu_build, tmp_path)
    result = harness.verify("cpu", "--bin-dir", broken, code=1)
    assert (result.failure["class"], broken_cpu.BUGS[bug].part in result.failure["summary"]) == ("output", True)
    assert harness.audit(result) == ("sound", "fail")
    asking_less = harness("verify", "cpu", "--bin-dir", broken, "--set=witnesses.arithmetic=off", code=0)
    assert asking_less.stdout.startswith("PASS  cpu; not checked: arithmetic\n")


@on_x86
@pytest.mark.parametrize(
    ("library", "function", "case"),
    [
        ("libggml-cpu.so", "ggml_cpu_bf16_to_fp32", "tails"),
        ("libggml-base.so", "dequantize_row_q6_K", "Q6_K-embeddings"),
    ],
)
def test_a_conversion_that_does_nothing(harness, cpu_build, tmp_path, library, function, case):
    broken = shutil.copytree(cpu_build, tmp_path / "broken", symlinks=True)
    with (broken / library).open("r+b") as file:
        elf = ELFFile(file)
        (symbol,) = elf.get_section_by_name(".dynsym").get_symbol_by_name(function)
        file.seek(next(elf.address_offsets(symbol["st_value"])))
        file.write(b"\xc3")  # return
    assert harness.verify("cpu", "--bin-dir", broken, code=1).failure["summary"].startswith(f"in case {case}, ")


def test_the_recipes_own_type_of_cache(harness, cpu_build, tmp_path):
    bug = broken_cpu.BUGS["iq4_nl-table"]
    broken, _ = broken_cpu.planted(bug._replace(wrong=bug.right[::-1]), cpu_build, tmp_path, "libggml-base.so")
    flags = ("--bin-dir", broken, "--model", model_kinds.random_llama(tmp_path / "m.gguf"))
    result = harness.verify("cpu", *flags, settings=["run.cache_type_v=iq4_nl"], code=1)
    assert result.failure["summary"].startswith("in case recipe-cache, ")


@pytest.mark.long
@pytest.mark.parametrize("kind", ["f32", "bf16", "q4_1", "q5_0", "q5_1", "iq4_nl"])
def test_each_type_of_cache_leaves_room(harness, cpu_build, kind):
    result = harness.verify("cpu", settings=[f"run.cache_type_{each}={kind}" for each in "kv"], code=0)
    assert re.search(r"all 11 cases agree.* at [1-4]\d%", result.check("arithmetic")["detail"])


@pytest.fixture
def without_libraries(tmp_path, monkeypatch):
    """The harness finds its C libraries through the first distribution of its name, and this one has none."""
    (info := tmp_path / "bare/llama_harness-0.1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: llama-harness\nVersion: 0.1.0\n")
    monkeypatch.setenv("PYTHONPATH", str(info.parent))


@on_x86
@pytest.mark.parametrize("through", ["llama-server", "the binding"])
def test_a_host_without_a_compiler(harness, cpu_build, wheel_of, tmp_path, without_libraries, through):
    def verify(bin_dir, code):
        flags = ("--bin-dir", bin_dir) if through == "llama-server" else ("--wheel", wheel_of(bin_dir))
        return harness.verify("cpu", *flags, code=code)

    healthy = verify(cpu_build, 0)
    assert [healthy.check(name)["status"] for name in ("trace", "arithmetic")] == ["unavailable", "confirmed"]
    assert "IQ4_NL" in verify(with_bug("iq4_nl-table", cpu_build, tmp_path), 1).failure["summary"]


@pytest.fixture(scope="session")
def portable(tmp_path_factory):
    return Path(
        Harness(tmp_path_factory.mktemp("portable"))("build", "portable", "--json", code=0).json["build"]["bin_dir"]
    )


def variants_of(result):
    checks = (each for each in result.json["checks"] if each["name"].startswith("variant."))
    return {each["name"].removeprefix("variant."): each for each in checks}


@pytest.mark.long
@on_x86
def test_each_variant_is_run_or_named(harness, portable):
    result = harness.verify("portable", code=0)
    variants = variants_of(result)
    assert variants.keys() == {path.stem.removeprefix("libggml-cpu-") for path in portable.glob("libggml-cpu-*.so")}
    assert {variants[name]["status"] for name in ("x64", "sse42")} == {"confirmed"}
    assert {each["status"] for each in variants.values()} <= {"confirmed", "unavailable"}
    assert_each_loss_is_found(harness.folder(result), ["variants.observed.json", "arithmetic-tails-x64-cpu.log"])


@pytest.mark.long
@on_x86
def test_a_bug_in_a_variant_that_this_cpu_would_not_choose(harness, portable, tmp_path):
    broken = with_bug("iq4_nl-table", portable, tmp_path, "libggml-cpu-sandybridge.so")
    result = harness.verify("cpu", "--bin-dir", broken, code=1)
    assert "IQ4_NL products on the CPU's sandybridge variant" in result.failure["summary"]


@pytest.mark.long
@on_x86
def test_qemu_runs_a_variant_that_the_cpu_cannot(harness, portable, tmp_path):
    need("qemu-x86_64")
    kept = shutil.copytree(portable, tmp_path / "few", symlinks=True)
    for path in kept.glob("libggml-cpu-*.so"):
        if path.stem.removeprefix("libggml-cpu-") not in ("sse42", "haswell", "icelake"):
            path.unlink()
    variants = variants_of(harness.verify("cpu", "--bin-dir", kept, settings=["run.emulate=Nehalem"], code=0))
    assert variants["haswell"]["status"] == "confirmed"
    assert variants["icelake"]["detail"] == "neither this CPU nor qemu can execute it"
