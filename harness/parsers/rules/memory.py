"""What did not fit in memory, and whose memory it was. What relieves a device burdens the host."""

from dataclasses import replace

from harness.parsers.failure_rule import allocation
from harness.parsers.wording import only

ROOM_ON_THE_HOST = (
    "A server keeps prompts in the host's memory: lower {prompt_cache}.",
    "Lower the number of context checkpoints ({checkpoints}).",
    "Put more layers on the GPU ({more_layers}).",
    "Use a smaller model, free some of the host's memory, or raise the memory limit of the container or job.",
)
_ROOM_ON_A_DEVICE = (
    "Or offload fewer layers ({layers}).",
    "Or free some of the device's memory.",
    "Or keep the projector on the host ({projector_on_host}).",
)
_ROOM = f"{only('if_host', *ROOM_ON_THE_HOST)} {only('if_device', *_ROOM_ON_A_DEVICE)}"
_ANY_BUFFER = f"Use a smaller context ({{context}}). {_ROOM}"
_SMALLER_GRAPH = (
    "Use a smaller micro-batch ({micro_batch}) or context ({context}). Or turn flash attention on ({flash_attention})."
)
_HOST_BUFFER = r"(?:CPU\w*|AMX|HBM|BLAS|\w+_Host|output|a \S+ staging) buffer"
# The server shrinks its prompt cache, and SYCL does without a buffer for reordering.
_HARMLESS = r"pinned|OOMKilled\W+false|for prompt cache state|async_malloc of"
_KILL_OF = r"(?:[Oo]ut of memory: Kill(?:ed)? process|oom-kill:constraint=|earlyoom\S* sending SIG)"
_RUNS_A_MODEL = r'(?:\(|task=|")(?i:o?llama|kobold|python|main|server)'

OF_THE_HOST = allocation(
    rf"(?:failed|unable) to allocate {_HOST_BUFFER}|(?:cpu|amx)_buffer_type_alloc_buffer: failed to allocate"
    r"|std::bad_alloc|: bad allocation|insufficient memory \(attempted|ggml_[mc]alloc: failed to allocate"
    r"|ErrorOutOfHostMemory|_OUT_OF_HOST_MEMORY|runtime: out of memory|runtime: cannot allocate memory"
    r"|error loading model: (?:mmap failed|MapViewOfFile failed|CreateFileMappingA failed)"
    rf"|{_KILL_OF}.*{_RUNS_A_MODEL}|killed by the OOM killer|result 'oom-kill'|systemd-oomd killed"
    r"|Detected \d+ oom[-_]kill|task \d+: Out Of Memory|OOMKilled|OutOfMemoryError: Container killed"
    r"|[Ee]xceeded (?:job )?memory limit|node was low on resource: memory"
    r"|\b(?:_Array)?MemoryError(?:: |\\[rn]|(?m:\r?$))",
    "the host's memory ran out",
    " ".join((*ROOM_ON_THE_HOST, "Or use a smaller context ({context}).")),
    unless=_HARMLESS,
)
OF_ANOTHER_PROGRAM = replace(OF_THE_HOST, pattern=_KILL_OF, unless=_RUNS_A_MODEL)
"""The killed program may be this one under another name, until this one answers again."""
OF_A_DEVICE = allocation(
    r"(?:cuda|aclrt)Malloc failed|(?:CUDA|ROCm|MUSA) error.*out of memory|CUBLAS_STATUS_ALLOC_FAILED"
    r"|Device memory allocation of size \d+ failed|failed to allocate [\d.]+ MiB \(err|ErrorOutOfDeviceMemory"
    r"|(?:failed|unable) to allocate [A-Z]\S{2,} buffer(?: of size|\s*(?m:$))|SYCL\d+: cannot allocate \d+ MiB"
    r"|(?:CUDA|ROCm) error: the resource allocation failed|can't allocate \d+ Bytes"
    r"|_OUT_OF_(?:DEVICE_MEMORY|RESOURCES)",
    "the device's memory ran out",
    " ".join(("Use a smaller context ({context}).", *_ROOM_ON_A_DEVICE)),
    unless=f"{_HARMLESS}|{_HOST_BUFFER}",
)
OF_THE_CONTEXT = allocation(
    r"failed to (?:allocate (?:compute (?:\w+ )?buffers|output buffer|graph\b)|reserve (?:graph buffers"
    r"|initial output))",
    "a compute buffer did not fit in {memory}",
    f"{_SMALLER_GRAPH} {_ROOM}",
    unless="graph, reserving",
)
UNRESERVED = allocation(
    r"ggml_gallocr_\w+: failed to allocate \S+ buffer",
    "a compute buffer did not fit in {memory}",
    f"{_SMALLER_GRAPH} {_ROOM}",
)
"""A context says so itself when it cannot go on after this line. A projector ignores it."""
OF_THE_PROJECTOR = allocation(
    r"\w+: loaded multimodal model|warmup: flash attention is|_compute_meta: graph splits",
    "the projector's compute buffer did not fit in {memory}, so it cannot read a large image",
    "Leave room for it with a smaller context ({context}). {if_device}Or raise {free_margin}. Or lower {image_tokens}. "
    + _ROOM,
)
"""These lines end a projector's warm-up. They are a failure only after an allocation has failed."""

MEMORY = (
    allocation(
        r"failed to allocate buffer for (?:kv|rs) cache|llama_kv_cache_init\(\) failed",
        "the KV cache did not fit in {memory}",
        f"Use a smaller context ({{context}}). Or quantize the KV cache ({{small_cache}}). {_ROOM}",
    ),
    allocation(
        r"model requires more system memory (\(.*\) than is available \([^)]*\))",
        "the model needs more of the host's memory {}",
        "Use a smaller model or context ({context}), or free some memory. In Docker or WSL, raise the memory limit.",
    ),
    allocation(
        r"unable to allocate .{1,80} buffer|error loading model: (?:failed to allocate|mmap failed"
        r"|MapViewOfFile failed|CreateFileMappingA failed)"
        r"|failed to allocate buffer for (?:lora|control)",
        "the weights did not fit in {memory}",
        f"Use a smaller quantization. {_ROOM}",
    ),
    OF_THE_CONTEXT,
    allocation(
        r"error loading model: (?:vector::_M_range_check|invalid vector subscript)",
        "llama.cpp could not split the model among the devices, most likely because they report no free memory",
        "The file is probably sound. Give the split yourself ({split} 1 for one GPU), or free some of the GPU's "
        "memory.",
    ),
    allocation(
        r"Not enough memory for command submission|kIOGPUCommandBufferCallbackErrorOutOfMemory",
        "the GPU ran out of memory while it computed",
        "Use a smaller context ({context}) or model. On unified memory, the prompt cache ({prompt_cache}) counts too.",
    ),
    allocation(
        r"Requested (?:buffer|preallocation) size (?:exceeds device|is too large)",
        "one buffer is larger than the device allows",
        _SMALLER_GRAPH,
    ),
    UNRESERVED,
    OF_THE_HOST,
    OF_ANOTHER_PROGRAM,
    OF_A_DEVICE,
    allocation(
        r"error: vm_allocate failed|failed to allocate (?:\S+ )?buffer(?: of|,) size|failed to allocate Metal buffer of"
        r"|failed to allocate \S+ buffer\s*(?m:$)"
        r"|not enough space in the (?:context's memory pool|scratch memory)|insufficient system resources"
        r"|ErrorOutOf\w*Memory|memory layout cannot be allocated|insufficient memory - required allocations",
        "{memory} ran out, and the log does not say for which buffer",
        _ANY_BUFFER,
        unless=_HARMLESS,
    ),
)

UNPINNED = allocation(r"Failed to allocate pinned memory(\.)?", "", "")
"""With a full stop, as in older builds, the next line gives the reason."""
RETRIES = {
    allocation(r"retrying without pipeline parallelism|model layout did not fit, applying backoff", "", ""): 20,
    allocation(r"device buffer, using host copies", "", ""): 3,
    UNPINNED: 2,
}
"""Lines that answer a failure up to this many lines before them. If the other way fails too, llama.cpp says so."""
