"""Why a program did not start: its libraries, its options and its port."""

from harness.parsers.failure_rule import build_environment, device, runtime_environment, usage
from harness.parsers.rules.endings import NOT_A_DEATH, death_by
from harness.schema.results import Reason

_PROBING = "Unable to load cudart|^dlopen: "  # Ollama looks for every vendor's driver, and goes on without it

ILLEGAL_INSTRUCTION = runtime_environment(
    rf"[Ii]llegal (?:hardware )?instruction|trap invalid opcode|0x[cC]000001[dD]|-1073741795|{death_by((4,), 'ILL')}",
    "the program was ended by an illegal instruction",
    "If it was built for another CPU: {any_cpu}. If it was built for this one, try another compiler.",
    unless=NOT_A_DEATH,
    reason=Reason.ILLEGAL_INSTRUCTION,
)
NO_TOOLKIT_LIBRARY = runtime_environment(
    r"(lib(?:cudart|cublas|cublasLt|nccl|amdhip64|hipblas|rocblas|sycl|svml|mkl\w+)\.so\S*): cannot open shared",
    "the toolkit's library {} is missing",
    "Install the runtime of the toolkit version that this build was made with, and add its folder to "
    "LD_LIBRARY_PATH. For oneAPI, source setvars.sh.",
    unless=_PROBING,
)

HOST = (
    runtime_environment(
        r"could not select device driver .* with capabilities|unknown or invalid runtime name: nvidia",
        "Docker cannot pass a GPU to a container",
        "Install the NVIDIA Container Toolkit, run `nvidia-ctk runtime configure`, and restart Docker.",
    ),
    runtime_environment(
        r"requirement error: unsatisfied condition: (cuda>=[\d.]+)",
        "the host's driver is too old for this image, which needs {}",
        "Update NVIDIA's driver on the host, or use an image that was built with an older CUDA.",
    ),
    runtime_environment(
        r"(libcuda\.so\S*): cannot open shared object file",
        "the shared library {} is missing",
        "It comes with NVIDIA's driver, not with the toolkit. Install the driver; give a container `--gpus all`.",
        unless=_PROBING,
    ),
    NO_TOOLKIT_LIBRARY,
    runtime_environment(
        r"(\S+): cannot open shared object file|Library not loaded: (\S+)|Error loading shared library (\S+):",
        "the shared library {} is missing",
        "Install it, or add its folder to LD_LIBRARY_PATH.",
        unless=_PROBING,
    ),
    runtime_environment(
        r"Shared library with base name '(\w+)' not found|(incompatible architecture) \(have",
        "the package's library for this machine is missing: {}",
        "Install llama-cpp-python again with --force-reinstall --no-cache-dir, and with a Python for this "
        "machine's own architecture. Do not start Python in the package's source folder.",
    ),
    runtime_environment(
        r"0x[cC]000013[59]|-1073741515|3221225781|Could not find module '[^']+\.dll'",
        "Windows could not load a DLL of this program, or one that it needs",
        "Put the toolkit's runtime DLLs beside the program, and install the Visual C++ Redistributable.",
    ),
    runtime_environment(
        r"version [`'](\S+)' not found|undefined symbol: (\S+)|Symbol not found: (\S+)",
        "a library on this host lacks {}",
        "Take all of the ggml libraries from one build, and check LD_LIBRARY_PATH for those of another. If a library "
        "of the system lacks it, build on this host.",
    ),
    runtime_environment(
        r"failed to (?:find ggml_backend_init in|initialize backend from) ([^\s:\x22]+)",
        "the backend library {} does not fit this build",
        "Take all of the ggml libraries from one build, and check the driver of that backend.",
    ),
    runtime_environment(
        r"no backends are loaded|no CPU backend found|failed to initialize CPU backend",
        "the build loads its backends when it starts, and none was loaded",
        "Keep the libggml-cpu libraries beside the program. A binding must call ggml_backend_load_all() first, or "
        "use a build without GGML_BACKEND_DL.",
    ),
    ILLEGAL_INSTRUCTION,
    runtime_environment(
        r"couldn't (?:bind (?:HTTP|to) server socket|start HTTP listener)|[Aa]ddress already in use"
        r"|Failed to create server socket",
        "the port is in use, or the address is not this host's",
        "Stop the program that holds the port, or choose another port. Check --host too.",
    ),
    runtime_environment(
        r"failed to (?:start|launch) (ffmpeg|ffprobe)|(ffprobe) failed for",
        "a video could not be read with {}",
        "Install ffmpeg, put it on the PATH, and check that it can play the file.",
    ),
    runtime_environment(
        r"(Expected HELLO command, update client|HELLO request size mismatch)",
        "a client of this RPC server speaks another version of the protocol: {}",
        "Run the same build of llama.cpp on both ends.",
    ),
    build_environment(
        r"(RPC not supported in this build|llguidance .*is not enabled|subprocess is not enabled on this build"
        r"|video is not supported in this build|failed to find RPC backend|built without SSL support)",
        "this build lacks a feature: {}",
        "Build again with its option: GGML_RPC, LLAMA_LLGUIDANCE, LLAMA_SUBPROCESS, MTMD_VIDEO or LLAMA_OPENSSL.",
    ),
)

_TURN_FLASH_ON = (
    "Turn flash attention on ({flash_attention}). "
    "{if_forced_off}llama.cpp itself turned flash attention off, since this model or device cannot run it."
)

OPTIONS = (
    usage(
        r"error: (?:invalid|unknown) argument: (on|off|auto)\b",
        "llama.cpp found the value {} after an option that takes none",
        "In older builds --flash-attn is a switch: write it alone, or leave it out. Or: {update}.",
    ),
    usage(
        r"error: (?:invalid|unknown) (?:parameter for )?argument: (\S+)",
        "llama.cpp does not know the option {}",
        "Check it against this build's --help: options change between commits.",
    ),
    device(
        r"error(?: while handling argument .*invalid|: unknown) device: (\S+)",
        "llama.cpp has no device {}",
        "`llama-cli --list-devices` shows the devices that it can use.",
        unless="device: CPU",
    ),
    usage(
        r"(V cache quantization requires.*|quantized V cache.*requires.*)",
        "llama.cpp rejected the settings: {}",
        _TURN_FLASH_ON + " Without flash attention, leave the V cache at f16 ({cache_type}).",
    ),
    usage(
        r"(SPLIT_MODE_TENSOR requires flash_attn.*)",
        "llama.cpp rejected the settings: {}",
        _TURN_FLASH_ON + " Without flash attention, use the split by layers ({by_layers}).",
    ),
    usage(
        r"([KV] cache type \S+ with block size .*|model does not support different K .*|FP8 cache (?:is not|scale) .*)",
        "the KV cache type does not suit this model: {}",
        "Use f16 for both the K and the V cache.",
    ),
    usage(
        r"(device \S+ does not support split buffers|SPLIT_MODE_TENSOR (?:needs|not implemented).*"
        r"|not possible to use split mode .*)",
        "the split mode does not work here: {}",
        "Use the default split by layers ({by_layers}).",
    ),
    usage(
        r"(MoE cache (?:requires|does not support|is too small).*)",
        "the cache for experts does not work here: {}",
        "Remove --moe-cache-mib, or raise it. It needs a model with experts, a GPU, and the split by layers.",
    ),
    usage(
        r"(image_max_pixels \(\d+\) is less than image_min_pixels.*)",
        "the limits on an image's size contradict each other: {}",
        "Raise --image-max-tokens, or lower --image-min-tokens.",
    ),
    usage(
        r"(Model does not have chat template|Model does not support chat mode|Full duplex models only run in)",
        "llama-mtmd-cli cannot chat with this model: {}",
        "Name an old model's template with --chat-template. Run a speech model with llama-tts or llama-server.",
    ),
    usage(
        r"(Missing importance matrix for tensor \S+|requantizing from type \w+ is disabled)",
        "llama-quantize refused its input: {}",
        "Quantize from an F16 or BF16 model. The smallest IQ types also need --imatrix.",
    ),
    usage(
        r"error while handling (?:argument|environment variable) (.+)|(invalid value for main_gpu.*)"
        r"|(n_seq_max must be <=.*|n_ctx_seq == 0|n_(?:batch|ctx) and \S+ cannot both be zero)"
        r"|((?:malformed|invalid \w+(?: value)? for) KV override.*|Unsupported attempt to override.*)",
        "llama.cpp rejected {}",
        "Check the value against this build's --help.",
    ),
    usage(
        r"error: (--[\w-]+ (?:is required|or -hf is required|(?:is )?not supported).*"
        r"|the supplied chat template is not.*)"
        r"|(--spec-type \S+ (?:requires|does not match).*|draft-simple requires.*|unknown speculative type.*)"
        r"|(DSpark draft has no confidence head.*|draft-\w+ cannot be combined|synthetic acceptance .*(?:must|are).*)"
        r"|(server tools, MCP servers or MCP proxy are enabled on a non-loopback.*|static assets path not found.*)"
        r"|((?:MCP starting|tools setup) failed.*|--connect is not available.*|failed to parse UI config.*)",
        "the options do not work together: {}",
        "Change the option that the message names. A template in Jinja needs --jinja.",
    ),
    usage(
        r"(preset file does not exist.*|failed to (?:open server preset|parse server config) file.*"
        r"|option '\S+' (?:not recognized in preset|is not allowed in remote presets).*"
        r"|failed to (?:initialize router models|load models on startup).*)",
        "the router's models cannot be set up: {}",
        "Check the file of --models-preset, the folder of --models-dir, and --models-max.",
    ),
)
