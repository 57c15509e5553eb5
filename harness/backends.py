"""The backends: one row each."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

BackendName = Literal["cpu", "metal", "cuda", "vulkan", "hip", "sycl"]

Advice = Mapping[str, str]
"""How to get something, by family of system: debian, fedora, arch, macos, and `any` for the rest."""


@dataclass(frozen=True)
class Compiler:
    language: str
    variable: str
    """The environment variable that names the compiler for CMake."""
    names: tuple[str, ...]
    advice: Advice
    home_variables: tuple[str, ...] = ()
    """Options or variables that name a toolkit's folder. They come before the PATH."""
    homes: tuple[str, ...] = ()
    """Where toolkits are usually installed. They come after the PATH."""
    in_home: tuple[str, ...] = ()
    """The compiler's paths within a toolkit."""


@dataclass(frozen=True)
class Need:
    """A prerequisite, which CMake looks for in the same way as llama.cpp's own build."""

    name: str
    test: str
    """CMake code that sets `found`. See builds/probes/CMakeLists.txt for the macros."""
    advice: Advice
    mark: str = ""
    """Text in the backend's sources. The prerequisite applies only to commits that contain this text."""
    option: str = ""
    """The prerequisite does not apply when this option is off."""


@dataclass(frozen=True)
class SetupScript:
    """A toolkit's shell script, which must be sourced both to build and to run."""

    name: str
    home_variable: str
    """The variable that names the script's folder."""
    homes: tuple[str, ...]
    """Where the script is looked for without that variable."""
    done_variable: str
    """The variable that the script sets once it has been sourced."""


_CXX_ADVICE = {
    "debian": "sudo apt-get install build-essential",
    "fedora": "sudo dnf install gcc-c++",
    "arch": "sudo pacman -S base-devel",
    "macos": "xcode-select --install",
    "any": "Install a C and C++ compiler, or name one in CC and CXX",
}
_HOST_COMPILERS = (
    Compiler("C", "CC", ("cc", "gcc", "clang"), _CXX_ADVICE),
    Compiler("CXX", "CXX", ("c++", "g++", "clang++"), _CXX_ADVICE),
)


@dataclass(frozen=True, kw_only=True)
class Backend:
    name: BackendName
    has_devices: bool = True
    """Whether the backend computes on devices other than the host's CPU."""
    names_software_device: str | None = None
    """The variable that selects, by number, a device that is emulated on the CPU. llama.cpp otherwise skips it."""
    has_drm_figures: bool = True
    """Whether the kernel's DRM figures can show this backend's memory."""
    systems: tuple[str, ...] = ("Linux", "Darwin")
    options: Mapping[str, str] = field(default_factory=dict)
    """Further CMake defaults."""
    compilers: tuple[Compiler, ...] = _HOST_COMPILERS
    setup_script: SetupScript | None = None
    needs: tuple[Need, ...] = ()
    architecture_options: tuple[str, ...] = ()
    """Where the GPU architectures are named: the usual option first, and CMake's own, which outranks it, last.

    Without any, the build is for the GPUs of this host.
    """
    example_architecture: str = ""
    device_nodes: tuple[str, ...] = ()
    """One of these exists on a host with such a GPU."""
    hiding: Mapping[str, str] = field(default_factory=dict)
    """Environment variables with which the driver shows no device."""
    container_options: tuple[str, ...] = ()
    """The options of `docker run` that pass its devices in."""
    nvidia_capabilities: str = ""
    """The parts of NVIDIA's driver that a container needs, if the backend can use such a card."""
    debian_packages: tuple[str, ...] = ()
    """What a CI job installs to build it. A vendor's compiler comes with the job's image."""
    device_prefix: str = ""
    """A regular expression for how its devices and their buffers are named in logs."""
    build_variables: tuple[str, ...] = ()
    """Environment variables that change what is built."""
    driver_variables: tuple[str, ...] = ()
    """Environment variables that change what the driver does. Records keep them."""
    gib_per_job: float = 2.0
    """Memory for one compiler process. The largest of a CPU build takes 1.9 GB."""
    no_device_hint: str = ""

    @property
    def switch(self) -> str:
        """The CMake option that turns the backend on."""
        return f"GGML_{self.name.upper()}"


def _vulkan_part(debian: str, fedora: str, arch: str, macos: str) -> Advice:
    return {
        "debian": f"sudo apt-get install {debian}",
        "fedora": f"sudo dnf install {fedora}",
        "arch": f"sudo pacman -S {arch}",
        "macos": f"brew install {macos}",
        "any": "Install the Vulkan SDK and set VULKAN_SDK",
    }


_CUDA = {
    "debian": "Install the whole toolkit (cuda-toolkit, from NVIDIA's apt repository), or set CUDA_PATH to one",
    "fedora": "Install the whole toolkit (cuda-toolkit, from NVIDIA's dnf repository), or set CUDA_PATH to one",
    "arch": "sudo pacman -S cuda",
    "any": "Install the whole CUDA toolkit, or set CUDA_PATH to one",
}
_ROCM = {
    "arch": "sudo pacman -S rocm-hip-sdk",
    "fedora": "sudo dnf install rocm-hip-devel hipblas-devel rocblas-devel",
    "any": "Install ROCm 6.3 or later (rocm-hip-sdk, from AMD's repository), or set ROCM_PATH to it",
}
_ONEAPI = {"any": "Install Intel's oneAPI Base Toolkit. Outside /opt/intel/oneapi, set ONEAPI_ROOT"}

_ROWS = (
    Backend(name="cpu", has_devices=False, driver_variables=("OMP_NUM_THREADS", "OMP_PROC_BIND")),
    Backend(
        name="metal",
        systems=("Darwin",),
        options={"GGML_BLAS": "ON", "GGML_METAL_EMBED_LIBRARY": "ON"},
        needs=(Need("the Metal frameworks", "find_library(found MetalKit NO_CACHE)", _CXX_ADVICE),),
        hiding={"GGML_METAL_DEVICES": "0"},
        device_prefix="MTL|Metal",
        build_variables=("SDKROOT", "DEVELOPER_DIR", "MACOSX_DEPLOYMENT_TARGET"),
        driver_variables=("MTL_DEBUG_LAYER", "MTL_SHADER_VALIDATION"),
        no_device_hint="Check that GGML_METAL_DEVICES is not 0, and run on a Mac itself: containers and most virtual "
        "machines have no Metal device.",
    ),
    Backend(
        name="cuda",
        has_drm_figures=False,
        systems=("Linux",),
        compilers=(
            *_HOST_COMPILERS,
            Compiler(
                "CUDA",
                "CUDACXX",
                ("nvcc",),
                _CUDA,
                home_variables=("CUDAToolkit_ROOT", "CUDA_PATH", "CUDA_HOME"),
                homes=("/usr/local/cuda", "/opt/cuda", "/usr/local/cuda-*"),
                in_home=("bin/nvcc",),
            ),
        ),
        needs=(
            Need("the CUDA runtime", "package(CUDAToolkit)", _CUDA),
            Need("cuBLAS", "compiles(cublas_v2.h cublasHandle_t CUDA::cublas)", _CUDA),
            Need(
                "libcuda.so, for linking",
                "if(GGML_CUDA_NO_VMM OR TARGET CUDA::cuda_driver)\nset(found TRUE)\nendif()",
                {"any": "Install the toolkit's stub of it (cuda-driver-dev), or add that folder to CMAKE_LIBRARY_PATH"},
            ),
            Need("nvml.h", "compiles(nvml.h nvmlDevice_t CUDA::toolkit)", _CUDA, mark="<nvml.h>"),
        ),
        architecture_options=("CMAKE_CUDA_ARCHITECTURES",),
        example_architecture="90",
        device_nodes=("/dev/nvidiactl", "/dev/nvmap", "/dev/dxg"),
        hiding={"CUDA_VISIBLE_DEVICES": "-1"},
        container_options=("--gpus", "all"),
        nvidia_capabilities="compute,utility",
        device_prefix="CUDA",
        build_variables=(
            *("CUDACXX", "CUDAHOSTCXX", "CUDAFLAGS", "CUDAARCHS", "CUDA_PATH", "CUDAToolkit_ROOT"),
            *("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN"),
        ),
        driver_variables=("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "NVIDIA_VISIBLE_DEVICES"),
        gib_per_job=3.0,
        no_device_hint="Check nvidia-smi and CUDA_VISIBLE_DEVICES. The driver must be as new as the toolkit, and no "
        "stub library may come before it. A container needs `--gpus all`.",
    ),
    Backend(
        name="vulkan",
        names_software_device="GGML_VK_VISIBLE_DEVICES",
        needs=(
            Need(
                "the Vulkan loader and headers",
                "package(Vulkan)",
                _vulkan_part("libvulkan-dev", "vulkan-loader-devel", "vulkan-devel", "vulkan-loader molten-vk"),
            ),
            Need(
                "glslc",
                'set(found "${Vulkan_GLSLC_EXECUTABLE}")',
                _vulkan_part("glslc", "glslc", "shaderc", "shaderc"),
            ),
            Need(
                "SPIRV-Headers",
                "package(SPIRV-Headers CONFIG)",
                _vulkan_part("spirv-headers", "spirv-headers-devel", "spirv-headers", "spirv-headers"),
                mark="find_package(SPIRV-Headers",
            ),
            Need(
                "Vulkan headers with VK_EXT_layer_settings",
                "compiles(vulkan/vulkan.h VkLayerSettingEXT Vulkan::Vulkan)",
                {"any": "Get newer headers (the Vulkan SDK, or conda-forge's libvulkan-headers) and set VULKAN_SDK"},
                mark="LayerSettingEXT",
            ),
        ),
        hiding={"VK_DRIVER_FILES": "/dev/null", "VK_ICD_FILENAMES": "/dev/null"},
        container_options=("--device", "/dev/dri"),
        nvidia_capabilities="compute,graphics,utility",  # the driver's allocator and compiler come with compute
        debian_packages=("glslc", "libvulkan-dev", "mesa-vulkan-drivers", "spirv-headers"),
        device_prefix="Vulkan",
        build_variables=("VULKAN_SDK",),
        driver_variables=(
            *("VK_DRIVER_FILES", "VK_ICD_FILENAMES", "VK_ADD_DRIVER_FILES", "VK_INSTANCE_LAYERS"),
            *("VK_LOADER_DRIVERS_SELECT", "VK_LOADER_DRIVERS_DISABLE", "MESA_VK_DEVICE_SELECT", "DRI_PRIME"),
        ),
        no_device_hint="Install the GPU's Vulkan driver and check `vulkaninfo --summary`. "
        "A container needs /dev/dri; for NVIDIA, the graphics capability, and libEGL and libXext in its image.",
    ),
    Backend(
        name="hip",
        systems=("Linux",),
        compilers=(
            *_HOST_COMPILERS,
            Compiler(
                "HIP",
                "HIPCXX",
                (),  # a clang on the PATH is seldom ROCm's; hipconfig is asked instead
                _ROCM,
                home_variables=("ROCM_PATH", "HIP_PATH"),
                homes=("/opt/rocm", "/opt/rocm-*"),
                in_home=("llvm/bin/clang", "lib/llvm/bin/clang"),
            ),
        ),
        needs=(
            Need("HIP", "package(hip)", _ROCM),
            Need("ROCm 6.3 or later", 'at_least("${hip_VERSION}" 6.3)', _ROCM, mark="VERSION_LESS 6.3"),
            Need("hipBLAS", "package(hipblas)", _ROCM),
            Need("rocBLAS", "package(rocblas)", _ROCM),
        ),
        architecture_options=("GPU_TARGETS", "AMDGPU_TARGETS", "CMAKE_HIP_ARCHITECTURES"),
        example_architecture="gfx1100",
        device_nodes=("/dev/kfd", "/dev/dxg"),
        hiding={"HIP_VISIBLE_DEVICES": "-1"},
        container_options=("--device", "/dev/kfd", "--device", "/dev/dri"),
        debian_packages=("hipblas-dev", "rocblas-dev"),
        device_prefix="ROCm",
        build_variables=("HIPCXX", "HIPFLAGS", "HIP_PATH", "ROCM_PATH", "HIP_DEVICE_LIB_PATH"),
        driver_variables=(
            *("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"),
            *("HSA_OVERRIDE_GFX_VERSION", "HSA_XNACK"),
        ),
        gib_per_job=3.0,
        no_device_hint="Check rocminfo and HIP_VISIBLE_DEVICES. The user needs access to /dev/kfd and /dev/dri "
        "(the render and video groups).",
    ),
    Backend(
        name="sycl",
        systems=("Linux",),
        # CC and CXX are ignored: where they are set, they seldom name a SYCL compiler.
        compilers=(Compiler("C", "", ("icx",), _ONEAPI), Compiler("CXX", "", ("icpx",), _ONEAPI)),
        setup_script=SetupScript(
            "setvars.sh", "ONEAPI_ROOT", ("/opt/intel/oneapi", "~/intel/oneapi"), "SETVARS_COMPLETED"
        ),
        needs=(
            Need("a compiler that takes -fsycl", "check_compiler_flag(CXX -fsycl found)", _ONEAPI),
            Need("oneMKL for SYCL", "provides(MKL MKL::MKL_SYCL::BLAS)", _ONEAPI),
            Need(
                "oneDNN for Intel GPUs",  # the distributions' own packages are for the CPU alone
                'package(DNNL HINTS "$ENV{DNNLROOT}" /opt/intel/oneapi/dnnl/latest /usr/intel/oneapi/dnnl/latest)\n'
                'string(COMPARE EQUAL "${DNNL_GPU_VENDOR}" INTEL found)',
                {"any": "Install intel-oneapi-dnnl-devel, or build without it: build.options.GGML_SYCL_DNN=OFF"},
                mark="(GGML_SYCL_DNN=ON) but not found",
                option="GGML_SYCL_DNN",
            ),
        ),
        hiding={"ONEAPI_DEVICE_SELECTOR": "!*:gpu"},
        container_options=("--device", "/dev/dri"),
        device_prefix="SYCL",
        build_variables=("ONEAPI_ROOT", "MKLROOT", "DNNLROOT"),
        driver_variables=("ONEAPI_DEVICE_SELECTOR", "ZE_AFFINITY_MASK", "ZES_ENABLE_SYSMAN"),
        gib_per_job=4.0,
        no_device_hint="Check sycl-ls and ONEAPI_DEVICE_SELECTOR. Intel GPUs need the Level Zero driver and "
        "access to /dev/dri (the render group).",
    ),
)

BACKENDS: Mapping[str, Backend] = {row.name: row for row in _ROWS}

DEVICE_SWITCHES = (
    *(row.switch for row in _ROWS if row.has_devices),
    # llama.cpp has more backends than the harness can judge. They stay off.
    *("GGML_RPC", "GGML_CANN", "GGML_ET", "GGML_HEXAGON", "GGML_KOMPUTE", "GGML_MUSA", "GGML_OPENCL"),
    *("GGML_OPENVINO", "GGML_VIRTGPU", "GGML_WEBGPU", "GGML_ZDNN", "GGML_ZENDNN"),
)

FURTHER_SWITCHES: Mapping[str, str] = {
    "cpu-variants": "GGML_CPU_ALL_VARIANTS",
    "rpc": "GGML_RPC",
    **{str(row.name): row.switch for row in _ROWS if row.has_devices},
}
"""What build.backends can name."""

OLD_SWITCHES = {
    **{f"LLAMA_{name}": f"GGML_{name}" for name in ("CUDA", "METAL", "VULKAN", "SYCL", "RPC", "CANN")},
    "LLAMA_CUBLAS": "GGML_CUDA",
    "LLAMA_HIPBLAS": "GGML_HIP",
    "GGML_HIPBLAS": "GGML_HIP",
}

DOWNLOAD_OPTIONS = (
    *("LLAMA_USE_PREBUILT_UI", "LLAMA_BUILD_UI", "LLAMA_CONNECT", "LLAMA_LLGUIDANCE", "LLAMA_BUILD_BORINGSSL"),
    *("LLAMA_BUILD_LIBRESSL", "GGML_CPU_KLEIDIAI", "GGML_OPENMP_FETCH", "GGML_CUDA_CCCL_VERSION"),
)


def is_on(value: str) -> bool:
    """Whether CMake's `if(VARIABLE)` takes a value as true."""
    word = value.upper()
    return not (word in {"", "0", "OFF", "NO", "FALSE", "N", "IGNORE", "NOTFOUND"} or word.endswith("-NOTFOUND"))
