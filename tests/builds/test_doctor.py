"""Toolkits, the probe and `doctor`, with stand-ins for the hardware and tools that a host may lack."""

import platform
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from harness.backends import BACKENDS, DEVICE_SWITCHES
from harness.builds.probe import failure_class, judge_devices
from harness.builds.toolchain import cmake_options, find_toolchain
from harness.cli.main import app
from harness.errors import PrerequisiteError
from harness.recipe.load import load_recipe
from harness.system import environment, host
from harness.toolkits import architectures
from tests.support.command import ROOT, Result

linux_only = pytest.mark.skipif(platform.system() != "Linux", reason="CUDA, HIP and SYCL build only on Linux")

INSUFFICIENT = "error\tCUDA driver version is insufficient for CUDA runtime version\t"
NO_CODE = "broken\tTesla T4\tno kernel image is available for execution on the device"
H100 = "gpu\tNVIDIA H100\t"
LAVAPIPE = "software\tllvmpipe (LLVM 15.0.6, 256 bits)\t"
NAME_90 = "build.options.CMAKE_CUDA_ARCHITECTURES=90"

# Finds every need but $LACKS, and "builds" a program that prints $DEVICES.
CMAKE = """\
if [ "$1" = --build ]; then
    echo '#!/bin/sh\necho "$DEVICES"' > "$2/devices"
    exec chmod +x "$2/devices"
fi
printf '%s\\n' "$@" > "$0.args"
echo '-- probe: compilers\n-- probe: languages'
for number in 0 1 2 3 4; do [ $number = "$LACKS" ] || echo "-- probe: found $number"; done
"""
# Like Intel's, it takes the shell's arguments for its own and refuses to be $0.
SETVARS = """\
[ "${0##*/}" = setvars.sh ] && { echo ':: ERROR: this script must be sourced'; exit 255; }
[ $# = 0 ] || return 1
echo ':: initializing oneAPI environment'
echo ':: WARNING: a component is old' >&2
export PATH="$ONEAPI_ROOT/compiler/bin:$PATH" SETVARS_COMPLETED=1
export CMAKE_PREFIX_PATH="$ONEAPI_ROOT/mkl" DNNLROOT="$ONEAPI_ROOT/dnnl"
"""


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def program(path, script="echo 1.0"):
    write(path, f"#!/bin/sh\n{script}\n").chmod(0o755)
    return path


def run(*args, settings=(), code):
    """In this process, which has the stand-in table of backends."""
    words = [*map(str, args), *(f"--set={setting}" for setting in settings)]
    done = CliRunner().invoke(app, words, catch_exceptions=False)
    assert done.exit_code == code, done.output
    return Result(done.exit_code, done.stdout, done.stderr)


def gaps(recipe, *settings, code=3):
    (readiness,) = run("doctor", recipe, "--json", settings=settings, code=code).json["recipes"]
    return {each["name"]: each for each in readiness["findings"] if each["status"] == "missing"}


def toolchain(recipe, *settings):
    return find_toolchain(load_recipe(recipe, overrides=settings))


def judged(recipe, *lines, settings=()):
    return judge_devices("\n".join(lines), load_recipe(recipe, overrides=settings))


@pytest.fixture(autouse=True)
def no_toolkits(monkeypatch, tmp_path):
    """Hide this host's GPUs, and its toolkits outside the PATH. Stand-ins go under tmp_path instead."""
    for name, row in list(BACKENDS.items()):
        compilers = tuple(replace(c, homes=tuple(f"{tmp_path}{home}" for home in c.homes)) for c in row.compilers)
        nodes = tuple(f"{tmp_path}{node}" for node in row.device_nodes)
        monkeypatch.setitem(BACKENDS, name, replace(row, compilers=compilers, device_nodes=nodes))
        for variable in {*row.build_variables, "CUDA_HOME", "SETVARS_COMPLETED"} - {"SDKROOT", "DEVELOPER_DIR"}:
            monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("ONEAPI_ROOT", str(tmp_path / "oneapi"))


@pytest.fixture
def path(monkeypatch, tmp_path):
    """The only folder on the PATH, with stand-ins for the host compilers and for CMake."""
    folder = tmp_path / "path"
    for name, script in {"cc": "echo 1.0", "c++": "echo 1.0", "cmake": CMAKE}.items():
        program(folder / name, script)
    for name in ("bash", "chmod", "git"):
        (folder / name).symlink_to(shutil.which(name))
    for name in ("CC", "CXX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(folder))
    package = SimpleNamespace(version="1.0", locate_file=lambda _: folder / "cmake")
    monkeypatch.setattr("harness.builds.toolchain.distribution", lambda _: package)
    return folder


@pytest.fixture
def toolkits(path, tmp_path):
    program(path / "nvcc")
    program(tmp_path / "opt/rocm/llvm/bin/clang")


@pytest.mark.parametrize(
    ("recipe", "line", "name", "detail", "hint", "class_"),
    [
        ("cuda", f"{INSUFFICIENT}0", "driver library", "libcuda.so.1", "nvidia-smi", "runtime-environment"),
        ("cuda", f"{INSUFFICIENT}12040", "driver", "it supports CUDA 12.4", "Update the driver", "device"),
        ("cuda", "error\tCUDA driver is a stub library\t0", "driver", "stub library", "no stub", "device"),
        ("cuda", NO_CODE, "device", "Tesla T4 cannot run the build's code", "CMAKE_CUDA_ARCHITECTURES", "device"),
        ("cuda", "broken\tA100\tout of memory", "device", "A100 cannot be used: out of", "another job", "device"),
        ("hip", "broken\tRadeon\tinvalid device function", "device", "Radeon cannot run", "GPU_TARGETS", "device"),
        ("hip", "error\tdriver version is insufficient\t0", "driver", "insufficient", "rocminfo", "device"),
        ("sycl", "error\tinsufficient permissions\t", "driver", "insufficient permissions", "sycl-ls", "device"),
        ("vulkan", LAVAPIPE, "device", "the only device is a software one, llvmpipe", "vulkaninfo", "device"),
        ("metal", "", "device", "no metal device was found", "Mac", "device"),
    ],
)
def test_why_nothing_can_run(recipe, line, name, detail, hint, class_):
    (gap,) = judged(recipe, line)
    assert (gap.name, gap.needed_to, gap.status, failure_class(gap)) == (name, "run", "missing", class_)
    assert detail in gap.detail
    assert hint in gap.hint


def test_a_software_device_counts_only_where_the_recipe_allows():
    assert [each.status for each in judged("vulkan-software", LAVAPIPE)] == ["ok"]
    assert [each.detail for each in judged("vulkan", "WARNING: a driver's chatter", LAVAPIPE, H100)] == ["NVIDIA H100"]


def test_an_unused_integrated_gpu_counts_only_where_the_recipe_names_devices():
    lines, two = ("gpu\tRadeon RX 7900\t", "unused\tRadeon Graphics\t"), "expect.min_devices=2"
    assert [each.status for each in judged("hip", *lines)] == ["ok"]
    assert judged("hip", *lines, settings=[two])[-1].status == "missing"
    assert judged("hip", *lines, settings=[two, "run.devices=ROCm0,ROCm1"])[-1].status == "ok"


def test_several_gpus():
    two = ["expect.min_devices=2"]
    assert [each.status for each in judged("cuda", H100, H100, settings=two)] == ["ok", "ok"]
    assert [each.status for each in judged("cuda", NO_CODE, H100)] == ["ok", "missing"]
    assert judged("vulkan", H100, LAVAPIPE, settings=two)[-1].detail == "1 can be used, and expect.min_devices is 2"


@linux_only
@pytest.mark.parametrize("variable", ["CUDA_PATH", "CUDA_HOME", "CUDAToolkit_ROOT"])
def test_a_named_cuda_toolkit_comes_before_the_path(toolkits, tmp_path, monkeypatch, variable):
    nvcc = program(tmp_path / "my cuda/bin/nvcc")
    write(tmp_path / "my cuda/lib64/libcudart.so.13")
    monkeypatch.setenv(variable, str(tmp_path / "my cuda"))
    options = cmake_options(load_recipe("cuda"), toolchain("cuda"))
    assert (options["CMAKE_CUDA_COMPILER"], options["CUDAToolkit_ROOT"]) == (str(nvcc), str(tmp_path / "my cuda"))
    assert options["CMAKE_INSTALL_RPATH"] == f"$ORIGIN;{tmp_path}/my cuda/lib64"


@linux_only
def test_a_conda_toolkit_named_in_the_recipe(path, tmp_path):
    nvcc, root = program(tmp_path / "env/bin/nvcc"), tmp_path / "env/targets/x86_64-linux"
    (root / "bin").mkdir(parents=True)
    (root / "bin/nvcc").symlink_to(nvcc)
    for setting in (f"build.env.CUDA_PATH={tmp_path}/env", f"build.options.CUDAToolkit_ROOT={root}"):
        assert toolchain("cuda", setting).options == {"CMAKE_CUDA_COMPILER": str(nvcc), "CUDAToolkit_ROOT": str(root)}


@linux_only
def test_the_newest_installed_toolkit_comes_after_the_path(path, tmp_path):
    with pytest.raises(PrerequisiteError, match="nvcc was not found"):
        toolchain("cuda")
    _, newest = (program(tmp_path / f"usr/local/cuda-{version}/bin/nvcc") for version in ("12.9", "12.10"))
    assert toolchain("cuda").compilers["CUDA"] == newest
    on_path = program(path / "nvcc")
    assert toolchain("cuda").compilers["CUDA"] == on_path


@linux_only
def test_arguments_of_a_device_compiler_are_kept(toolkits, path):
    cuda = toolchain("cuda", "build.env.CUDACXX=nvcc -allow-unsupported-compiler")
    assert cuda.options["CMAKE_CUDA_COMPILER"] == f"{path}/nvcc;-allow-unsupported-compiler"
    clang = program(path / "amdclang")
    assert toolchain("hip", "build.env.HIPCXX=amdclang --rocm-path=/r").env["HIPCXX"] == f"{clang} --rocm-path=/r"


@linux_only
@pytest.mark.parametrize("way", ["ROCM_PATH", "hipconfig", "/opt"])
def test_rocm_outside_the_path(path, tmp_path, monkeypatch, way):
    program(path / "clang")  # not ROCm's
    home = tmp_path / ("opt/rocm-6.4.1" if way == "/opt" else "elsewhere")
    clang = program(home / "lib/llvm/bin/clang")
    if way == "hipconfig":
        program(path / "hipconfig", f'[ "$1" = -l ] && echo {clang.parent} || echo {home}')
    else:
        (home / "lib/cmake/hip").mkdir(parents=True)
    if way == "ROCM_PATH":
        monkeypatch.setenv(way, str(home))
    env = toolchain("hip").env
    assert (env["HIPCXX"], env["ROCM_PATH"], env["HIP_PATH"]) == (str(clang), str(home), str(home))


@linux_only
def test_a_distributions_rocm_gets_no_rocm_path(path, tmp_path):
    clang = program(tmp_path / "llvm-21/bin/clang")
    program(path / "hipconfig", f'[ "$1" = -l ] && echo {clang.parent} || echo /usr')
    assert not {"ROCM_PATH", "HIP_PATH"} & toolchain("hip").env.keys()


@linux_only
def test_the_oneapi_environment_is_loaded_once(path, tmp_path, monkeypatch):
    write(tmp_path / "oneapi/setvars.sh", SETVARS)
    icx, icpx = (program(tmp_path / "oneapi/compiler/bin" / name) for name in ("icx", "icpx"))
    monkeypatch.setenv("CXX", "c++")
    monkeypatch.delenv("OLDPWD", raising=False)  # bash drops it if that folder is gone
    found = toolchain("sycl")
    assert found.options == {"CMAKE_C_COMPILER": str(icx), "CMAKE_CXX_COMPILER": str(icpx)}
    assert found.identity["$DNNLROOT"] == f"{tmp_path}/oneapi/dnnl"
    assert environment.for_backend("sycl", found.env) == found.env
    assert "SETVARS_COMPLETED" not in toolchain("cpu").env


@linux_only
@pytest.mark.parametrize("script", ["return 1", "exit 0"])
def test_a_broken_setvars_is_a_missing_compiler(path, tmp_path, script):
    write(tmp_path / "oneapi/setvars.sh", script)
    assert "icx was not found" in gaps("sycl")["toolchain"]["detail"]


@linux_only
@pytest.mark.parametrize("for_gpus", [True, False])
def test_onemkl_and_onednn_must_be_for_gpus(tmp_path, for_gpus):
    home = write(tmp_path / "oneapi/setvars.sh", SETVARS).parent
    without_fsycl = 'for word; do shift; [ "$word" = -fsycl ] || set -- "$@" "$word"; done'
    for name, real in {"icx": "cc", "icpx": "c++"}.items():
        program(home / "compiler/bin" / name, f'{without_fsycl}\nexec {real} "$@"')
    blas = "add_library(MKL::MKL_SYCL::BLAS INTERFACE IMPORTED)"
    write(home / "mkl/lib/cmake/mkl/MKLConfig.cmake", blas if for_gpus else "")
    write(home / "dnnl/lib/cmake/dnnl/dnnl-config.cmake", f"set(DNNL_GPU_VENDOR {'INTEL' if for_gpus else 'NONE'})")
    missing = [] if for_gpus else ["oneMKL for SYCL", "oneDNN for Intel GPUs"]
    assert list(gaps("sycl")) == missing  # exit 3 either way: this compiler makes nothing that finds a device


@linux_only
def test_an_option_takes_a_need_away(path, monkeypatch):
    program(path / "icx")
    program(path / "icpx")
    monkeypatch.setenv("DEVICES", "gpu\tIntel Arc\t")
    monkeypatch.setenv("LACKS", "2")
    assert "GGML_SYCL_DNN=OFF" in gaps("sycl")["oneDNN for Intel GPUs"]["hint"]
    assert not gaps("sycl", "build.options.GGML_SYCL_DNN=OFF", code=0)


@linux_only
@pytest.mark.parametrize(
    ("said", "detail"),
    [
        (
            "host_config.h:143:2: error: #error -- unsupported GNU version! gcc versions later than 13 are not",
            "the host compiler is too new for this nvcc",
        ),
        ("nvcc fatal   : Unknown option --fast", "it does not work: nvcc fatal : Unknown option --fast"),
    ],
    ids=["new host compiler", "unknown cause"],
)
def test_an_nvcc_that_does_not_work(tmp_path, monkeypatch, said, detail):
    version = '[ "$1" = --version ] && exec echo "nvcc: NVIDIA (R) Cuda compiler driver"'
    program(tmp_path / "cuda/bin/nvcc", f"{version}\necho '{said}' >&2\nexit 1")
    (tmp_path / "cuda/nvvm/libdevice").mkdir(parents=True)  # by which CMake knows a toolkit
    monkeypatch.setenv("CUDA_PATH", str(tmp_path / "cuda"))
    found = gaps("cuda", NAME_90)
    assert {name: gap["detail"] for name, gap in found.items()} == {"the CUDA compiler": detail}


@linux_only
@pytest.mark.parametrize(
    ("recipe", "flag"), [("cuda", "CMAKE_CUDA_ARCHITECTURES=90"), ("hip", "GPU_TARGETS=gfx1100")], ids=["cuda", "hip"]
)
def test_a_builder_with_no_gpu_must_name_the_architectures(project, toolkits, recipe, flag):
    assert f"--set build.options.{flag}" in gaps(recipe)["GPU architectures"]["hint"]
    refused = run("build", recipe, *project.flags, "--json", code=3)
    assert f"--set build.options.{flag}" in refused.check("prerequisites")["detail"]
    assert list(gaps(recipe, f"build.options.{flag}")) == ["device"]


@linux_only
@pytest.mark.parametrize(
    ("recipe", "options", "define"),
    [
        ("cuda", [], "CMAKE_CUDA_ARCHITECTURES=native"),
        ("cuda", ["CMAKE_CUDA_ARCHITECTURES=80;90"], "CMAKE_CUDA_ARCHITECTURES=80;90"),
        ("hip", ["AMDGPU_TARGETS=gfx908", "GPU_TARGETS=gfx90a"], "CMAKE_HIP_ARCHITECTURES=gfx90a"),
        ("hip", ["GPU_TARGETS=gfx90a", "CMAKE_HIP_ARCHITECTURES=gfx942"], "CMAKE_HIP_ARCHITECTURES=gfx942"),
    ],
)
def test_the_probe_has_the_architectures_of_the_build(toolkits, path, tmp_path, monkeypatch, recipe, options, define):
    write(tmp_path / "dev/dxg")
    monkeypatch.setenv("DEVICES", H100)
    assert not gaps(recipe, *(f"build.options.{option}" for option in options), code=0)
    assert f"-D{define}" in (path / "cmake.args").read_text().splitlines()


@linux_only
@pytest.mark.parametrize(("line", "class_"), [(f"{INSUFFICIENT}0", "runtime-environment"), (NO_CODE, "device")])
def test_verify_stops_before_a_build_that_could_not_run(project, toolkits, tmp_path, monkeypatch, line, class_):
    monkeypatch.setenv("DEVICES", line)
    failure = run("verify", "cuda", *project.flags, "--json", settings=[NAME_90], code=1).failure
    assert (failure["class"], failure["stage"]) == (class_, "build")
    assert "use `llama-harness build`" in failure["hint"]
    assert not list(tmp_path.glob("logs/*/configure.log"))


@linux_only
def test_metal_on_linux():
    assert gaps("metal")["toolchain"]["detail"] == "metal builds only on macOS"
    assert "only on macOS" in run("build", "metal", "--json", code=3).check("prerequisites")["detail"]


@pytest.mark.parametrize("name", sorted(file.stem for file in ROOT.glob("recipes/*.yaml")))
def test_a_shipped_recipe_switches_on_one_backend(path, name):
    recipe = load_recipe(name)
    options = cmake_options(recipe, toolchain("cpu"))
    assert recipe.backend == {"smollm2": "cpu", "portable": "cpu", "vulkan-software": "vulkan"}.get(name, name)
    wanted = [] if recipe.backend == "cpu" else [f"GGML_{recipe.backend.upper()}"]
    assert [switch for switch in DEVICE_SWITCHES if options[switch] != "OFF"] == wanted


def test_the_architectures_in_a_cuda_binary(path, tmp_path):
    nvcc, files = program(tmp_path / "cuda/bin/nvcc"), [tmp_path / "llama-cli", tmp_path / "libggml-cuda.so"]
    assert architectures(files, nvcc) is None
    program(
        nvcc.parent / "cuobjdump",
        """case "$1 ${2##*/}" in
        "--list-elf libggml-cuda.so") for n in 1.sm_90 2.sm_120a 3.sm_90; do echo "ELF file 1: lib.$n.cubin"; done ;;
        "--list-ptx libggml-cuda.so") echo "PTX file    1: lib.1.sm_90.ptx" ;;
        *) echo "cuobjdump info    : File '$2' does not contain device code"; exit 255 ;;
        esac""",
    )
    assert architectures(files, nvcc) == ("compute_90", "sm_120a", "sm_90")
    assert architectures(files[:1], nvcc) is None
    assert architectures(files, None) is None


def test_doctor_cpu(harness):
    result = harness("doctor", "cpu", "--json", code=0)
    assert list(result.json) == ["host", "recipes"]
    (cpu,) = result.json["recipes"]
    findings = cpu.pop("findings")
    assert cpu == {"recipe": "cpu", "backend": "cpu", "can_build": True, "can_run": True}
    assert findings[-1] == {"name": "device", "needed_to": "run", "status": "ok", "detail": "the CPU", "hint": ""}
    assert not (harness.cwd / "logs").exists()


@pytest.mark.parametrize(("compiler", "name"), [("no-such-cc", "toolchain"), ("false", "the C and C++ compilers")])
def test_doctor_without_a_working_compiler(compiler, name):
    assert list(gaps("cpu", f"build.env.CC='{compiler}'")) == [name]


def test_doctor_without_git(path):
    (path / "git").unlink()
    assert list(gaps("cpu")) == ["git"]


def test_doctor_of_an_unknown_recipe():
    run("doctor", "cdua", code=2)


def test_doctor_of_every_backend_passes_if_one_is_ready(path):
    assert [each["backend"] for each in run("doctor", "--json", code=0).json["recipes"]] == [*BACKENDS]
    screen = run("doctor", code=0).stdout
    assert "READY  cpu: can build, can run" in screen
    assert "NOT READY  hip: cannot build" in screen


@pytest.mark.parametrize(
    ("system", "release", "advice"),
    [
        ("Linux", {"ID": "ubuntu", "ID_LIKE": "debian"}, "sudo apt-get install glslc"),
        ("Linux", {"ID": "rocky", "ID_LIKE": "rhel centos fedora"}, "sudo dnf install glslc"),
        ("Linux", {"ID": "arch"}, "sudo pacman -S shaderc"),
        ("Linux", {"ID": "nixos"}, "Install the Vulkan SDK and set VULKAN_SDK"),
        ("Linux", None, "Install the Vulkan SDK and set VULKAN_SDK"),
        ("Darwin", None, "brew install shaderc"),
    ],
)
def test_advice_suits_the_system(monkeypatch, system, release, advice):
    def os_release():
        if release is None:
            raise FileNotFoundError
        return release

    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "freedesktop_os_release", os_release)
    (glslc,) = (need for need in BACKENDS["vulkan"].needs if need.name == "glslc")
    assert host.advice_for_os(glslc.advice) == advice
    assert all(host.advice_for_os(each.advice) for row in BACKENDS.values() for each in (*row.needs, *row.compilers))
