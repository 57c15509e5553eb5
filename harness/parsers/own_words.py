"""Tell llama.cpp's own words in a log line from the text that the line quotes.

Hiding secrets leaves these words alone, because the checks read them. A secret that equals them is public anyway.
"""

from collections.abc import Iterator

from harness.linear_regex import compile_for_bytes
from harness.parsers.device_lines import NO_GPU
from harness.parsers.lines import Sieve
from harness.parsers.troubles import RUN_PATTERNS
from harness.redaction import Keep

_SIZE = r"[\d.,]+ [KMG]?i?B"
_NAME = r'[^\r\n"=]{1,160}'
# Each pattern ends where a path, or other text from the user, may begin.
_FACTS = (
    # Loads
    r"llama_model_loader: loaded meta data with [\w -]* tensors from | \(version GGUF[\w ()]*",
    r"(?:llama\.cpp|\w*load_model): loading (?:draft )?model(?: from)?|\w+: loading draft model|starting ollama engine",
    r"llama_model_load: vocab only|llama_model_loader: (?:tensor '[\w.]+' overridden by|appended extra GGUF shard)",
    r"(?:print_info|llm_load_print_meta|llama_model_load_internal): (?:n_\w+|arch) += [\w.-]+",
    rf"print_info: file size += {_SIZE}|model has unused tensor \S+",
    r"load_tensors: layer +\d+ assigned to device \S+",
    r"[Tt]ensor \S+ (?:\([\w ]*\) )?buffer type overridd?en to \S+",
    r"(?:\w+: +)?(?:\[\w+\] )?offload(?:ed|ing) [\w/ ]+ to GPU",
    # Buffers and the graph
    rf"\w+: +(?:{_NAME} )?(?:buffer size|self size|mem required|system memory used|VRAM used) *[:=] +{_SIZE}",
    rf"ggml_metal_add_buffer: allocated '\w+ *' buffer, size = +{_SIZE}|(?:\w+: +)?(?:total )?VRAM used: {_SIZE}",
    rf'level=DEBUG|msg=\\?"(?:model weights|kv cache|compute graph)\\?" \w+=\S+ size=\\?"{_SIZE}|llama runner started',
    r"\w+: graph[\w ()=,:/]* splits = [\d/, ]+(?:\(with bs=\d+\)[\d, ]*)*|\.{10,}",
    r"llama_\w+: (?:constructing|n_ctx |(?:n_ubatch|flash_attn) +=)",
    r"## SPLIT #\d+: \S+|node # *\d+ \( *\w+\): [^\]\r\n]*\](?: use=\d+,c=\d)?",
    r"(?:CLIP )?using \S+ backend|\w+: loading lora adapter from|adding speculative implementation \S+",
    r"\w+: (?:WARNING: the \w+ graph uses unsupported operators|flash attention is not supported by [\w ;]+)",
    # Devices
    rf"llama_\w+: using device {_NAME} MiB free|llama_\w+: - device \d+: (?:{_NAME}\)|\w+)",
    rf"(?:cmn +\w+: +)?(?:- )?\w+ *: {_NAME} \(\d+ MiB, \d+ MiB free\)|Available devices:|\| +- \w+ \({_NAME}\) +\|",
    r"ggml_\w+: found \d+ \w+ devices|\w+: using \w+ for GPU acceleration",
    r'Device (?:\d+|description): [^\r\n"=,]{1,100}(?:, (?:compute capability|gfx))?',
    rf"(?:ggml_vulkan: (?:\d+ =|Using)|Vulkan\d+:) {_NAME} \| uma|ggml_vulkan: Warning: Device type is CPU",
    rf"\| *\d+\| *\[[\w :]+\]\|[^|\r\n]+\||ggml_metal_init: picking default device: {_NAME}",
    NO_GPU.pattern,
    # What marks a line as a quotation, from which no fact is read
    r'llama_model_loader: - kv |: general\.|example_format|Model metadata: |"(?:content|prompt|messages)\\?":',
    # Results
    r"\w+: model loaded|(?:server is )?listening on|cleaning up before exit|\[ Prompt: [\d.,]+ t/s",
    r"(?:slot print_timing: [\w |-]*|\w+: +)?(?:prompt )?eval time = +[\d.,]+ ms / +\d+ \w+",
    r"\d+/\d+ (?:tests|backends) passed|Backend \d+/\d+: \w+|\b[A-Z][A-Z\d_]+\([\w=,\[\].-]*\): |not supported",
    r'"(?:n_\w+|\w+_[nt]s)": ?[\[\d., \]]+|"(?:[cg]pu_info|backends|build_commit)": ?"[^"\r\n]*"',
)
_FACT = compile_for_bytes("|".join(_FACTS))
_FAILURES = Sieve((pattern, pattern) for pattern in RUN_PATTERNS)
_ANY = compile_for_bytes("|".join(f"(?m:{pattern})" for pattern in (*_FACTS, *RUN_PATTERNS, r"^\{")))
_CONTEXT_BYTES = 2000


def lines_to_treat_singly(block: bytes) -> Iterator[tuple[int, int]]:
    """Yield the start and the end of each line that is JSON, or that may hold llama.cpp's own words."""
    done = 0
    for found in _ANY.finditer(block):
        if found.end() > done:
            start = max(done, block.rfind(b"\n", 0, found.start()) + 1)
            done = block.find(b"\n", found.end() - 1) + 1 or len(block)
            yield start, done


def own_words_in(text: bytes) -> Keep:
    """Return a test of whether a part of some log lines is llama.cpp's own wording."""

    def is_own(start: int, end: int) -> bool:
        before = text[max(0, start - _CONTEXT_BYTES) : start].rpartition(b"\n")[2]
        part, after = text[start:end], text[end : end + _CONTEXT_BYTES].partition(b"\n")[0]
        line = before + part + after
        if not _ANY.search(line):
            return False
        if any(fact.start() < len(before) + len(part) and len(before) < fact.end() for fact in _FACT.finditer(line)):
            return True
        # A failure's rule still matches if the part is only something that the message quotes.
        return not _failures_in(line) <= _failures_in(before + b"hidden" + after)

    return is_own


def _failures_in(line: bytes) -> set[str]:
    return set(_FAILURES.sift(line.decode(errors="replace").rstrip()))
