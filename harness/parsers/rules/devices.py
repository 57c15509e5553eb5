"""A driver that did not start, and a device that failed."""

from harness.parsers.failure_rule import Rule, device, runtime_environment

_CHECK_DRIVER = "It must be as new as the toolkit, and not a stub library; a container must be given the GPU."

COMPUTING = (
    device(
        r"error.*(unsupported toolchain)",
        "the build has no code for this GPU that the driver can compile: {}",
        "The driver is older than the CUDA toolkit of this build. Update the driver, or build with an older toolkit.",
    ),
    device(
        r"rocBLAS error: (Cannot read \S*Tensile)|(hipErrorNoBinaryForGpu)|ROCm error: (invalid device function"
        r"|no kernel.*)",
        "the build or rocBLAS has no code for this GPU: {}",
        "Build with GPU_TARGETS set to this card's gfx name. For a card that ROCm does not support, set "
        "HSA_OVERRIDE_GFX_VERSION to a similar one, hide an integrated GPU with HIP_VISIBLE_DEVICES, or use Vulkan.",
    ),
    device(
        r"error.*(no kernel image is available|invalid device function|named symbol not found)"
        r"|ERROR: .*(has no device code compatible)",
        "the build has no code for this GPU: {}",
        "Build for this card's architecture (CMAKE_CUDA_ARCHITECTURES), with a toolkit that supports it.",
    ),
    device(
        r"(Remote RPC server crashed or returned malformed response)",
        "an RPC server stopped answering: {}",
        "Read that server's own log: it has often run out of memory. Run the same build on both ends.",
    ),
    device(
        r"(ErrorDeviceLost|ggml_vulkan: device (?:lost|fault) on.*|Error(?:ImpactingInteractivity|Timeout|Hang)\b"
        r"|the launch timed out.*|GPU has fallen off the bus)",
        "the driver reset the GPU: {}",
        "A long computation may have passed the driver's time limit: use a smaller micro-batch ({micro_batch}). "
        "Otherwise see the kernel's log (dmesg), and update the driver.",
    ),
    device(
        r"(does not support 16-bit storage|Shared memory size too small for matrix multiplication"
        r"|Error(?:Extension|Feature)NotPresent|Unsupported GPU Family.*|what\(\): +Unsupported device)",
        "this GPU or its driver lacks a feature that the backend needs: {}",
        "Update the driver, or choose another device or backend.",
    ),
    device(
        r"ggml_metal\w*: (?:error: )?(failed to (?:create|initialize the Metal|build '.*') library|Error Domain=.*"
        r"|failed to (?:compile|create) pipeline.*|kernel not found in any metal library.*"
        r"|failed to create command queue)"
        r"|((?:[Cc]ompute pipeline|pipeline layout|shader module) creation failed.*"
        r"|ggml_opencl: kernel compile error.*)",
        "the GPU's kernels did not compile: {}",
        "Update the system or the driver. For Metal, build with GGML_METAL_EMBED_LIBRARY=ON.",
    ),
    device(
        r"(?:CUDA|ROCm|MUSA|CANN|SYCL|cuBLAS) error(?: \d+ at \S+)?: (.+)|(command buffer \d+ failed.*)"
        r"|(can not find preferred GPU platform|No device of requested type available)|vk::\S+: (Error\w+)"
        r"|((?:Memory access fault|HW Exception) by GPU)|((?:Native API|backend) failed with error.*"
        r"|Native API failed.*)"
        r"|rocBLAS error: (.+)|ggml_(?:opencl|vulkan): (.*error \S+ at .*)|context: (failed to initialize \S+ backend)",
        "the device failed: {}",
        "Check the driver's version and the kernel's log (dmesg), and try `llama-harness self-test`.",
        unless="ErrorOutOf|async_malloc of",  # for MEMORY, which knows when it is harmless
    ),
)


def _driver_down(said: str, hint: str, unless: str = "") -> Rule:
    return device(f"failed to initialize ({said})", "the driver did not start: {}", hint, unless)


NO_DEVICE = {
    _driver_down(
        r"CUDA: (?:system has unsupported display driver|forward compatibility).*",
        "The driver's library and its kernel module differ. Reboot after a driver update. In a container, remove "
        "/usr/local/cuda/compat from the library path, or use an image for an older CUDA.",
    ): "cuda",
    _driver_down(
        r"CUDA: .+",
        f"Check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES. {_CHECK_DRIVER}",
        unless="unsupported display driver|forward compatibility",
    ): "cuda",
    _driver_down(
        r"ROCm: .+",
        "Check rocminfo and HIP_VISIBLE_DEVICES. The user or container needs /dev/kfd and /dev/dri (the render group).",
    ): "hip",
    _driver_down(r"MUSA: .+", f"Check the driver with mthreads-gmi. {_CHECK_DRIVER}"): "musa",
    _driver_down(r"CANN: .+", "Check the driver with npu-smi, and source the toolkit's set_env.sh."): "cann",
    device(
        r"ggml_vulkan: (No devices found|Invalid device index \d+|Error: Vulkan 1\.\d required)",
        "Vulkan has no usable device: {}",
        "Check the driver with `vulkaninfo --summary`, and GGML_VK_VISIBLE_DEVICES. Software devices are skipped.",
    ): "vulkan",
    device(
        r"(no SYCL device available.*)|ggml_(?:check_sycl|sycl\w*): (failed to initialize.*)",
        "SYCL has no usable device: {}",
        "Check sycl-ls, the Level Zero driver and ONEAPI_DEVICE_SELECTOR.",
    ): "sycl",
    device(
        r"ggml_opencl: (platf?orm IDs not available|could (?:not )?find any.*|invalid device number.*|no \w+ matching.*"
        r"|selected platform .* does not have any.*|(?:drop )?unsupported (?:device|GPU).*|device does not support.*"
        r"|OpenCL 2.0 or above is required)",
        "OpenCL has no usable device: {}",
        "Check clinfo, GGML_OPENCL_PLATFORM and GGML_OPENCL_DEVICE. The backend supports Adreno and Intel GPUs.",
    ): "opencl",
}
"""The backend of each rule. llama.cpp carries on after these, without that backend."""

UNLOADED_BACKEND = runtime_environment(
    r"(?:failed to (?:load|find ggml_backend_init in|initialize backend from)) [^\x22]{0,300}?"
    r"\b(?:lib)?ggml-(cuda|hip|vulkan|sycl|metal|opencl|musa|cann)[\w.-]*\.(?:so|dll|dylib)",
    "the library of the {} backend did not load",
    "Take all of the ggml libraries from one build, and install the driver and the runtime that this one needs.",
)
"""llama.cpp carries on after this too. A rule about the host's libraries may know the cause from the same line."""
