"""What did not fit in memory."""

from harness.parsers.failure_rule import Rule

_LESS = "Use a smaller context ({context}), or offload fewer layers ({layers})."

MEMORY = (
    Rule(
        "allocation",
        r"failed to allocate buffer for (?:kv|rs) cache|llama_kv_cache_init\(\) failed",
        "the KV cache did not fit in memory",
        "Use a smaller context ({context}), or a quantized KV cache ({small_cache}).",
    ),
    Rule(
        "allocation",
        r"model requires more system memory (\(.*\) than is available \([^)]*\))",
        "the model needs more of the host's memory {}",
        "Use a smaller model or context ({context}), or free some memory. In Docker or WSL, raise the memory limit.",
    ),
    Rule(
        "allocation",
        r"unable to allocate .{1,80} buffer|error loading model: (?:failed to allocate|mmap failed"
        r"|MapViewOfFile failed|CreateFileMappingA failed)"
        r"|failed to allocate buffer for (?:lora|control)",
        "the weights did not fit in memory",
        "Offload fewer layers ({layers}), use a smaller quantization, or free the device's memory.",
    ),
    Rule(
        "allocation",
        r"failed to (?:allocate (?:compute (?:\w+ )?buffers|output buffer|graph\b)|reserve (?:graph buffers"
        r"|initial output))",
        "a compute buffer did not fit in memory",
        "Use a smaller micro-batch ({micro_batch}) or a smaller context ({context}), or turn flash attention on.",
    ),
    Rule(
        "allocation",
        r"error loading model: (?:vector::_M_range_check|invalid vector subscript)",
        "llama.cpp could not split the model among the devices, most likely because they report no free memory",
        "The file is probably sound. Give the split yourself ({split} 1 for one GPU), or free some of the GPU's "
        "memory.",
    ),
    Rule(
        "allocation",
        r"Not enough memory for command submission|kIOGPUCommandBufferCallbackErrorOutOfMemory",
        "the GPU ran out of memory while it computed",
        "Use a smaller context ({context}) or model. On unified memory, the prompt cache (--cache-ram) counts too.",
    ),
    Rule(
        "allocation",
        r"Requested (?:buffer|preallocation) size (?:exceeds device|is too large)",
        "one buffer is larger than the device allows",
        "Use a smaller micro-batch ({micro_batch}) or context ({context}), or turn flash attention on.",
    ),
    Rule(
        "allocation",
        r"(?:(?:cuda|aclrt)Malloc failed|(?:CUDA|ROCm|MUSA) error.*out of memory|CUBLAS_STATUS_ALLOC_FAILED"
        r"|Device memory allocation of size \d+ failed|error: vm_allocate failed|failed to allocate [\d.]+ MiB \(err"
        r"|vk::\S+: ErrorOutOf\w+Memory|std::bad_alloc|failed to allocate (?:\S+ )?buffer(?: of|,) size"
        r"|insufficient memory \(attempted|not enough space in the (?:context's memory pool|scratch memory)"
        r"|Out of memory: Killed process|killed by the OOM killer|result 'oom-kill'"
        r"|Detected \d+ oom[-_]kill|task \d+: Out Of Memory|OOMKilled|OutOfMemoryError: Container killed"
        r"|failed to allocate Metal buffer of|SYCL\d+: cannot allocate \d+ MiB"
        r"|systemd-oomd killed|[Ee]xceeded (?:job )?memory limit|node was low on resource: memory"
        r"|(?:CUDA|ROCm) error: the resource allocation failed|: bad allocation|insufficient system resources"
        r"|can't allocate \d+ Bytes|ErrorOutOfMemory|_OUT_OF_(?:DEVICE_MEMORY|HOST_MEMORY|RESOURCES))",
        "memory ran out, and the log does not say for which buffer",
        _LESS,
        unless=r"pinned|OOMKilled\W+false",
    ),
)
