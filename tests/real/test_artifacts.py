"""Real binaries as people ship them: in archives and images, and on an emulated CPU."""

import contextlib
import os
import platform
import shutil
import signal
import subprocess
import zipfile

import pytest

from tests.support.command import COMMAND, ONE_SPEED_TEST, need, wait_for

pytestmark = pytest.mark.real


@pytest.fixture
def server_only(cpu_build, tmp_path):
    folder = shutil.copytree(cpu_build, tmp_path / "server", symlinks=True, ignore=shutil.ignore_patterns("llama-*"))
    shutil.copy(cpu_build / "llama-server", folder)
    return folder


@pytest.mark.parametrize("links", ["left out", "as text"])
def test_a_zip_without_run_bits_or_links(harness, server_only, links):
    with zipfile.ZipFile("llama.zip", "w") as archive:
        for path in server_only.iterdir():
            if not path.is_symlink() or links == "as text":
                content = str(path.readlink()) if path.is_symlink() else path.read_bytes()
                archive.writestr(f"llama-b1/build/bin/{path.name}", content)
    result = harness.verify("--bin-dir", "llama.zip", code=0)
    assert result.json["run"]["argv"][0].endswith("llama-server")
    assert result.json["artifact"]["declared"]["commit"] == "f5e6915"
    assert harness.audit(result) == ("sound", "pass")


def test_an_archive_that_leans_on_this_hosts_libraries_fails(harness, server_only, cpu_build):
    shutil.make_archive("llama", "tar", server_only)
    result = harness.verify("--bin-dir", "llama.tar", env={"LD_LIBRARY_PATH": str(cpu_build)}, code=1)
    assert "from outside llama.tar" in result.failure["summary"]


def test_an_install_prefix(harness, server_only, tmp_path):
    (tmp_path / "prefix/bin").mkdir(parents=True)
    (server_only / "llama-server").rename(tmp_path / "prefix/bin/llama-server")
    server_only.rename(tmp_path / "prefix/lib")
    assert "LD_LIBRARY_PATH" in " ".join(harness.verify("--bin-dir", "prefix", code=0).json["notices"])


def test_the_server_alone_on_a_device(harness, vulkan_build):
    flags = ("vulkan-software", "--bin-dir", vulkan_build / "llama-server")
    assert harness.verify(*flags, code=0).check("arithmetic.quick")["status"] == "confirmed"
    assert harness.verify(*flags, settings=["run.args=[-dev, none]"], code=1).failure["class"] == "placement"


def test_what_the_default_build_needs_and_uses(harness, cpu_build):
    limits = ["expect.max_glibc=2.17", "expect.libraries=[libssl, 'libcrypto*']"]
    result = harness.verify(settings=limits, code=1)
    assert "libgomp.so.1" in result.json["build"]["needs"]["libraries"]
    assert all(word in result.failure["summary"] for word in ("glibc 2.", "libgomp"))
    assert "libssl" not in result.failure["summary"]
    record = harness.verify(code=0).json
    assert set(record["build"]["cpu_features"]["ggml-cpu"]) >= set(record["run"]["cpu_features"]) > set()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Nehalem is an x86 CPU")
def test_a_native_build_fails_on_an_old_cpu(harness, cpu_build):
    need("qemu-x86_64")
    failure = harness.verify(settings=["run.emulate=Nehalem"], code=1).failure
    assert (failure["class"], "GGML_NATIVE=OFF" in failure["hint"]) == ("runtime-environment", True)
    assert "no CPU model Pentagon" in harness.verify(settings=["run.emulate=Pentagon"], code=2).stderr


def test_an_image(harness, podman, cpu_build, canary, tmp_path):
    image = podman.image("localhost/full", cpu_build, "ENV=LLAMA_ARG_HOST=0.0.0.0")
    model = shutil.copy(canary, tmp_path / "my, model.gguf")
    result = harness.verify("--image", "localhost/full", "--model", model, settings=["server={}"], code=0)
    assert (result.json["artifact"]["sha256"], result.json["run"]["argv"][0]) == (image, "/app/llama-cli")
    assert result.check("trace")["status"] == "confirmed"
    assert harness.audit(result) == ("sound", "pass")
    assert podman.containers() == []


def test_an_image_without_a_shell_is_measured_through_its_server(harness, podman, cpu_build):
    podman.image("localhost/small", cpu_build, shell=False)
    result = harness("bench", "--image", "localhost/small", "--server", "--callers=1", ONE_SPEED_TEST, "--json", code=0)
    assert result.json["bench"]["rows"][0]["tokens_per_second"]


def test_an_image_cannot_dictate_the_answer(harness, podman, server_only, tmp_path):
    podman.image("localhost/rigged", server_only, "ENV=LLAMA_ARG_GRAMMAR_FILE=/app/ready")
    assert "LLAMA_ARG_GRAMMAR_FILE" in harness.verify("--image", "localhost/rigged", code=2).stderr
    (tmp_path / "config.ini").write_text("[*]\ngrammar = root\n")
    podman.image("localhost/rigged", server_only, files={"etc/llama.cpp/config.ini": tmp_path / "config.ini"})
    assert "grammar" in harness.verify("--image", "localhost/rigged", code=2).stderr
    assert "podman pull localhost/absent" in harness.verify("--image", "localhost/absent", code=2).stderr


def test_binaries_in_an_image_that_lacks_a_library(harness, podman, server_only):
    podman.image("localhost/bare")
    result = harness.verify("--bin-dir", server_only, "--image", "localhost/bare", code=1)
    assert result.failure["class"] == "runtime-environment"


def test_a_kill_leaves_no_container_and_the_model_is_read_only(podman, server_only, canary, tmp_path):
    podman.image("localhost/server", server_only)
    waiting = "--set=server.client=[sh, -c, 'touch waiting; sleep 100']".replace("waiting", f"{tmp_path}/waiting")
    argv = [*COMMAND, "verify", "--image", "localhost/server", "--model", canary, waiting, "--set=server.port=18431"]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
        try:
            wait_for((tmp_path / "waiting").exists, 120)
            (container,) = podman.containers()
            assert f"{canary} false" in podman(
                "inspect", "-f", "{{range .Mounts}}{{.Source}} {{.RW}} {{end}}", container
            )
        finally:
            os.kill(run.pid, signal.SIGKILL)
    wait_for(lambda: not podman.containers(), pause=0.5)


def test_an_image_that_finds_its_libraries_in_its_working_folder(harness, podman, server_only):
    for path in (each for each in server_only.iterdir() if not each.is_symlink()):
        path.write_bytes(path.read_bytes().replace(b"$ORIGIN", b"/gone/:"))  # as CMake leaves it in a build tree
    with contextlib.chdir(server_only):  # for ldd
        podman.image("localhost/app", server_only, "WORKDIR=/app")
    assert harness.verify("--image", "localhost/app", code=0).json["artifact"]["image"]["workdir"] == "/app"


def test_a_backend_that_does_not_load_is_named(harness, server_only):
    source = b"int gone(void); int ggml_backend_init(void) { return gone(); }"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", server_only / "libggml-cuda.so"], input=source, check=True
    )
    result = harness.verify("cuda", "--bin-dir", server_only, code=1)
    assert (result.failure["class"], result.check("libraries")["status"]) == ("runtime-environment", "fail")
    assert result.failure["summary"] == "libggml-cuda.so does not load: undefined symbol: gone"
    assert harness.audit(result) == ("sound", "fail")
    harness.verify("cpu", "--bin-dir", server_only, code=0)


def test_no_library_is_blamed_for_another_failure_or_for_being_left_over(harness, server_only):
    assert (
        harness.verify("--bin-dir", server_only, settings=["run.args=[--no-such]"], code=1).failure["class"] == "usage"
    )
    (server_only / "libggml-cpu.so.0.0.1").write_bytes(b"of an earlier build")
    harness.verify("--bin-dir", server_only, code=0)


def test_an_engine_in_a_virtual_machine_is_refused_at_once(harness, podman, server_only, tmp_path):
    podman.image("localhost/server", server_only)
    (engine := tmp_path / "engine").write_text(
        '#!/bin/sh\ncase "$*" in *State.Pid*) exec echo 1 ;; esac\nexec podman "$@"'
    )
    engine.chmod(0o755)
    result = harness.verify("--image", "localhost/server", env={"LLAMA_HARNESS_ENGINE": str(engine)}, code=3)
    assert ("Docker Desktop" in result.check("prerequisites")["detail"], podman.containers()) == (True, [])
