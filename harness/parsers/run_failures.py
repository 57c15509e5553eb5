"""The lines that show why a run failed. llama.cpp exits 1 for every error, so the text decides; earlier rules win."""

from harness.errors import Reason
from harness.parsers.failure_rule import Rule

_PROBING = "Unable to load cudart|^dlopen: "  # Ollama looks for every vendor's driver, and goes on without it
_NEWER = "Pin a newer llama.cpp, or use a model converted for this one."
_AGAIN = "Download or copy the model again, and compare its hash with the publisher's."
_VERBOSE = "Run again with -lv 4 (or -v), which prints the cause."
_SMALLER_CONTEXT = "Use a smaller context (run.context, or -c), or a quantized KV cache (-ctk q8_0 -ctv q8_0)."
_REPORT = "Try another commit, and report it to llama.cpp with the log."
# What Docker, Kubernetes, systemd, Slurm and CI runners put before an exit status. A signal gives 128 plus its number.
_STATUS = r"(?:[Ee]xit(?:ed with)? (?:[Cc]ode|status):? +|Exited \(|code=exited, status=)"
# Not TERM, INT or HUP, which ask a program to stop.
_FAULTS = "(?:SEGV|ABRT|BUS|FPE|TRAP)"

STARTING = (
    Rule(
        "runtime-environment",
        r"(libcuda\.so\S*): cannot open shared object file",
        "the shared library {} is missing",
        "It comes with NVIDIA's driver, not with the toolkit. Install the driver; give a container `--gpus all`.",
        unless=_PROBING,
    ),
    Rule(
        "runtime-environment",
        r"(\S+): cannot open shared object file|Library not loaded: (\S+)"
        r"|Shared library with base name '(\w+)' not found|Could not find module '([^']+\.dll)'",
        "the shared library {} is missing",
        "Install it, or add its folder to LD_LIBRARY_PATH.",
        unless=_PROBING,
    ),
    Rule(
        "runtime-environment",
        r"version [`'](\S+)' not found|undefined symbol: (\S+)|Symbol not found: (\S+)",
        "a library on this host lacks {}",
        "Build on this host, or check LD_LIBRARY_PATH for libraries of another build.",
    ),
    Rule(
        "runtime-environment",
        rf"[Ii]llegal (?:hardware )?instruction|status=4/ILL|{_STATUS}132\b"
        r"|(?:by signal |with <Signals\.)SIGILL|0xc000001d",
        "the build uses instructions that this CPU lacks",
        "Build on this host, or with GGML_NATIVE=OFF.",
    ),
    Rule(
        "runtime-environment",
        r"couldn't bind (?:HTTP|to) server socket|[Aa]ddress already in use",
        "the port is in use",
        "Stop the program that holds it, or choose another port.",
    ),
    Rule(
        "usage",
        r"error: (?:invalid|unknown) (?:parameter for )?argument: (\S+)",
        "llama.cpp does not know the option {}",
        "Check it against this build's --help: options change between commits.",
    ),
    Rule(
        "device",
        r"error while handling argument .*invalid device: (\S+)",
        "llama.cpp has no device {}",
        "`llama-cli --list-devices` shows the devices that it can use.",
        unless="device: CPU",
    ),
    Rule(
        "usage",
        r"error while handling (?:argument|environment variable) (.+)|(invalid value for main_gpu.*)"
        r"|(V cache quantization requires.*|quantized V cache.*requires.*|device \S+ does not support split buffers)",
        "llama.cpp rejected {}",
        "Check the value against this build's --help.",
    ),
)

MODEL = (
    Rule("model-file", r"failed to load GGUF split from (.+)", "the shard {} is missing", "Put all shards together."),
    Rule(
        "model-file",
        r"invalid magic characters:? '(?:vers)",
        "the model file is a Git LFS pointer",
        "Fetch the real file with `git lfs pull`, or download it.",
    ),
    Rule("model-file", r"invalid magic|unknown \(magic, version\)", "the model file is not a GGUF", _AGAIN),
    Rule(
        "model-file",
        r"failed to open GGUF file '(.+)'|failed to open '?(.+?)'?: '?No such file|Model path does not exist: (.+)",
        "the model file {} cannot be opened",
        "Check the path and its permissions, and in a container the mount.",
    ),
    Rule(
        "model-compatibility",
        r"(?:unknown|unsupported) model architecture: '?([^'\s]+)",
        "this llama.cpp does not know the architecture {}",
        _NEWER,
    ),
    Rule(
        "model-compatibility",
        r"unknown (?:pre-)?tokenizer(?: type)?: '?([^'\s]+)",
        "this llama.cpp does not know the tokenizer {}",
        _NEWER,
    ),
    Rule(
        "model-compatibility",
        r"(has invalid ggml type \d+|only supports up to version \d+|GGUFv1 is no longer supported"
        r"|of type \d+ .*not a multiple of block size \(0\))",
        "this llama.cpp cannot read the model's format: {}",
        _NEWER,
    ),
    Rule(
        "model-compatibility",
        r"common_chat_templates_init: error: (.+)|chat template parsing error: (.+)",
        "this llama.cpp cannot read the chat template: {}",
        "Pin a newer llama.cpp, or give another template with --chat-template-file.",
    ),
    Rule(
        "model-file",
        r"data is not within the file bounds|failed to read (?:magic|header|key-value pairs|tensor info|tensor data)"
        r"|unexpectedly reached end of file|invalid split file|illegal split file|has invalid data",
        "the model file is truncated or damaged",
        _AGAIN,
    ),
    Rule(
        "model-compatibility",
        r"error loading model.*(missing tensor '[^']*'|wrong number of tensors.*"
        r"|tensor '[^']*' (?:has wrong shape|not found)"
        r"|key not found in model.*|CLIP cannot be used as main model|model (?:hyperparameters|vocabulary): .*)",
        "the model is not what this llama.cpp expects: {}",
        _NEWER,
    ),
)

MEMORY = (
    Rule(
        "allocation",
        r"failed to allocate buffer for (?:kv|rs) cache|llama_kv_cache_init\(\) failed",
        "the KV cache did not fit in memory",
        _SMALLER_CONTEXT,
    ),
    Rule(
        "allocation",
        r"unable to allocate .{1,80} buffer|error loading model: (?:failed to allocate|mmap failed)"
        r"|model requires more system memory",
        "the weights did not fit in memory",
        "Offload fewer layers (run.gpu_layers, or -ngl), use a smaller quantization, or free the device's memory.",
    ),
    Rule(
        "allocation",
        r"failed to allocate (?:compute (?:\w+ )?buffers|output buffer)",
        "a compute buffer did not fit in memory",
        "Use a smaller micro-batch (-ub) or a smaller context (run.context, or -c).",
    ),
    Rule(
        "allocation",
        r"(?:cudaMalloc failed|(?:CUDA|ROCm) error.*out of memory"
        r"|Device memory allocation of size \d+ failed"
        r"|vk::\S+: ErrorOutOf\w+Memory|std::bad_alloc|failed to allocate (?:\w+ )?buffer(?: of|,) size"
        r"|insufficient memory \(attempted|not enough space in the (?:context's memory pool|scratch memory)"
        r"|Out of memory: Killed process|killed by the OOM killer|result 'oom-kill'"
        r"|Detected \d+ oom[-_]kill|task \d+: Out Of Memory|Reason: +OOMKilled"
        r"|can't allocate \d+ Bytes|ErrorOutOfMemory|_OUT_OF_(?:DEVICE|HOST)_MEMORY)",
        "memory ran out, and the log does not say for which buffer",
        "Use a smaller context (run.context, or -c), or offload fewer layers.",
        unless="pinned",
    ),
)

COMPUTING = (
    Rule(
        "device",
        r"error.*(no kernel image is available|invalid device function|unsupported toolchain)"
        r"|rocBLAS error: (Cannot read \S*Tensile)|ERROR: .*(has no device code compatible)"
        r"|(hipErrorNoBinaryForGpu)",
        "the build has no code for this GPU: {}",
        "Build for this card's architecture (CMAKE_CUDA_ARCHITECTURES or GPU_TARGETS), and update the driver.",
    ),
    Rule(
        "device",
        r"(?:CUDA|ROCm|SYCL|cuBLAS) error(?: \d+ at \S+)?: (.+)|(ErrorDeviceLost)|(command buffer \d+ failed.*)"
        r"|ggml_metal\w*: error: (failed to create library)|(can not find preferred GPU platform)"
        r"|(No device of requested type available)|vk::\S+: (Error\w+)"
        r"|((?:Memory access fault|HW Exception) by GPU)|(Native API failed.*)|rocBLAS error: (.+)"
        r"|ggml_metal\w*: error: (Error Domain=.*|failed to initialize the Metal library)",
        "the device failed: {}",
        "Check the driver's version and the kernel's log (dmesg), and try the canary alone.",
        unless="ErrorOutOf",  # for MEMORY, which knows when it is harmless
    ),
)

TOO_LONG = Rule(
    "output",
    r"prompt is too long|error.*exceeds the available context size|Requested tokens \(\d+\) exceed context window",
    "the prompt does not fit in the context",
    "Use a larger context (run.context, or -c), or a shorter prompt.",
)
"""A server refuses that one request, and carries on."""

NO_DEVICE = (
    Rule(
        "device",
        r"failed to initialize ((?:CUDA|ROCm): .+)",
        "the driver did not start: {}",
        "Check the driver with nvidia-smi or rocminfo. It must be as new as the toolkit, and not a stub library; "
        "a container must be given the GPU.",
    ),
    Rule(
        "device",
        r"ggml_vulkan: (No devices found|Invalid device index \d+|Error: Vulkan 1\.\d required)",
        "Vulkan has no usable device: {}",
        "Check the driver with `vulkaninfo --summary`, and GGML_VK_VISIBLE_DEVICES. Software devices are skipped.",
    ),
    Rule(
        "device",
        r"(no SYCL device available.*)|ggml_(?:check_sycl|sycl\w*): (failed to initialize.*)",
        "SYCL has no usable device: {}",
        "Check sycl-ls, the Level Zero driver and ONEAPI_DEVICE_SELECTOR.",
    ),
)
"""llama.cpp carries on after these, on the CPU."""

_UNEXPLAINED = (
    Rule(
        "crash",
        r"(GGML_ASSERT(?:\(.*\) failed|: \S).*|Assertion (?:\W.* failed|failed: .*\.[chm].*)"
        r"|terminate called.*|libc\+\+abi\S*: terminating.*)",
        "llama.cpp crashed: {}",
        _REPORT,
    ),
    # GGML_ABORT prints `file:line: message`. So do Mesa's drivers, and compilers where they know no column.
    Rule(
        "crash",
        r"([\w-]+\.(?:c|cpp|cuh?|h|hpp|m):\d+: \S.*)",
        "llama.cpp aborted at {}",
        _REPORT,
        unless=r"MESA|FINISHME|\(VK_ERROR_|\d: (?:[Ww]arning|note|remark|required (?:from|by)|In )",
    ),
    Rule(
        "crash",
        r"([Ss]egmentation (?:fault|violation)|segfault at \w+|(?:Abort trap|Bus error|BPT trap): \d+"
        r"|SIG(?:ABRT|BUS): \w+|zsh: (?:abort|bus error|trace trap)|access violation \w+|code=dumped, status=\S+"
        rf"|code=killed, status=\d+/{_FAULTS}|(?:by signal |with <Signals\.)SIG{_FAULTS}|{_STATUS}13[34569]\b\)?)"
        r"|(?m:(?:^|[^a-z ]) *(Aborted|Bus error|Floating point exception|Trace/breakpoint trap)"
        r'(?:\r?$|\\[rn]|"| {2}))|((?:Aborted|Bus error|Floating point exception|breakpoint trap) +\(core dumped\))'
        r"|runner (?:process has )?terminated\W+(?:error\W+)?(signal: \w+|exit status \w+)",
        "llama.cpp crashed: {}",
        _REPORT,
        unless="signal: (?:terminated|interrupt)",
    ),
    Rule(
        "crash",
        r'(?m:\bKilled(?:: 9|\r?$|\\[rn]|"| {2}))|zsh: killed|status=9/KILL'
        rf"|(?:by signal |with <Signals\.)SIGKILL|{_STATUS}137\b",
        "llama.cpp was killed",
        "If nobody stopped it, the host most likely ran out of memory: see dmesg, and a container's limit.",
        reason=Reason.KILLED,
    ),
    TOO_LONG,
    Rule(
        "crash",
        r"(failed to decode, ret = -[23]|llama_decode returned -[23])",
        "a batch could not be computed: {}",
        _VERBOSE,
    ),
    Rule("crash", r"failed to initialize the context: (.+)", "the context could not be made: {}", "Check the options."),
    Rule("model-file", r"error loading model: (.+)", "the model did not load: {}", _AGAIN),
    Rule(
        "model-file",
        r"[Ff]ailed to (?:load|apply) (?:the )?((?:multimodal|vision|draft) model|lora adapter|control vector)",
        "the {} did not load",
        "Check its path, and that it was made for this model. The lines before this one may give the cause.",
    ),
    Rule("model-file", r"(?:[Ff]ailed|unable) to load model", "the model did not load", _VERBOSE),
    Rule(
        "crash",
        r"(?:[Ff]ailed|unable) to create (?:llama_|MTP |draft )?context",
        "the context could not be made",
        _VERBOSE,
    ),
    Rule(
        "crash",
        r"exiting due to .* error|the server exited before becoming ready",
        "the server exited before it was ready",
        "Read the lines before this one. " + _VERBOSE,
    ),
)

FATAL = (*STARTING, *MODEL, *MEMORY, *COMPUTING, *_UNEXPLAINED)

PATTERNS = tuple(rule.pattern for rule in (*FATAL, *NO_DEVICE))
