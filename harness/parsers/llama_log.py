"""llama.cpp's log formats, from 2023 to today, read into facts in one pass."""

import re
from collections.abc import Callable
from typing import NamedTuple

from harness.parsers import build_failures, run_failures
from harness.parsers.failure_rule import Finding, Rule, findings
from harness.parsers.lines import Line, Log, Origin, Search, Sieve, any_of, scan
from harness.parsers.log_facts import Buffer, Described, Load, LogFacts, Number, Target

IMITATION = re.compile(
    rb"\n[\d. IWED]{0,24}(?:llm_|llama\w*:|load_tensors|ggml_\w+:|print_info|sched_reserve|tensor \S+ \("
    rb"|model has unused|## SPLIT|node #|(?:cmn|srv|slot) .*: |\w+: .*buffer size"
    rb"| *- \w+ *: .* MiB| *Device \d+: |time=)"
)
"""Text that could pass for a line of the log, if llama.cpp copied it there."""

_NO_GPU = re.compile("no usable GPU found|no compatible GPUs were")
_MAX_NAMES = 200_000
_UNITS = {"B": 1, "KiB": 2**10, "MB": 2**20, "MiB": 2**20, "GiB": 2**30}
_SIZE = r"(?P<size>\d{1,12}(?:[.,]\d{1,6})?) (?P<unit>[KMG]iB|MB|B)"
_N = r"(\d{1,9})"
_LOADER = r"(?P<loader>(?:llm_)?load_tensors|llama_model_load_internal): +"
_OLLAMA = r'(?:time=.{0,120} )?msg=\\?"'
_OLLAMA_DEBUG = r'level=DEBUG source=\S+ msg=\\?"'
_AFTER_WEIGHTS = (
    r"\.{10}",
    r"llama_context: constructing|llama_(?:\w+_model|context): n_ctx |: (?:kv|KV) self size| compute buffer size =",
    r'msg=\\?"(?:compute graph|llama runner started)',
)
"""Lines that only show that the list of weight buffers is over."""

Match = re.Match[str]
Handler = Callable[["_Reader", Match, Line], None]


class _Format(NamedTuple):
    clue: str
    regex: re.Pattern[str]
    handler: Handler


_FORMATS: list[_Format] = []


def _on(clue: str, pattern: str) -> Callable[[Handler], Handler]:
    """Call a method for lines that match. `clue` is a short RE2 pattern that each of them holds, and few others."""

    def register(handler: Handler) -> Handler:
        _FORMATS.append(_Format(clue, re.compile(pattern), handler))
        return handler

    return register


def read_facts(log: Log, origin: Origin = "foreign") -> LogFacts:
    """In a foreign log the last real load counts. In our own the first does, and nothing after it can undo it."""
    reader = _Reader(origin)
    for line in scan(log, _WANTED, origin, reader.look_past_weights):
        reader.read(line)
    return reader.facts()


class _Reader:
    def __init__(self, origin: Origin) -> None:
        self.own = origin != "foreign"
        self.load = Load()
        self.previous = Load()
        self.sealed = False
        self.in_draft = False
        self.devices: dict[str, Described] = {}
        self.cuda_prefix = "CUDA"
        self.last_line = self.last_known_line = 0
        self.build = build_failures.BuildReader()
        self.troubles: dict[Rule, Finding] = {}
        self.troubles_are_old = False
        self.no_device: Finding | None = None
        self.no_gpu: Line | None = None
        self.ran: Line | None = None
        self.timings: dict[str, float] = {}

    def read(self, line: Line) -> None:
        self.last_line, text = line.number, line.text
        if line.from_logger:
            for _, regex, handler in (_TIMINGS if self.sealed else _ALL_FORMATS).sift(text):
                # In our own log a fact starts its line. Further along, it is something that the line quotes.
                if match := regex.match(text) if self.own else regex.search(text):
                    self.last_known_line = line.number
                    handler(self, match, line)
                    return
        if _NO_GPU.search(text):
            self.no_gpu = line
        if not self.own:
            self.build.read(line)
        if (suspects := _RULES.sift(text)) and (self.own or not build_failures.CHATTER.search(text)):
            self._note_troubles(suspects, line)

    def look_past_weights(self, search: Search) -> None:
        if self.load.weights and self.last_known_line <= self.load.last_weights_line:
            later = (line.number for line in search(_PAST_WEIGHTS) if line.number > self.last_known_line)
            self.last_known_line = next(later, self.last_known_line)

    def _note_troubles(self, suspects: list[Rule], line: Line) -> None:
        if no_device := [rule for rule in suspects if rule in run_failures.NO_DEVICE]:
            self.no_device = next(findings(no_device, line), self.no_device)
        # Only a rule's first line is kept.
        known = () if self.troubles_are_old else self.troubles
        for finding in findings([rule for rule in suspects if rule not in known and rule not in no_device], line):
            if self.troubles_are_old:
                self.troubles, self.troubles_are_old = {}, False
            self.troubles[finding.rule], self.last_known_line = finding, line.number

    def facts(self) -> LogFacts:
        worst = next((self.troubles[rule] for rule in run_failures.FATAL if rule in self.troubles), None)
        related = [each.line for each in self.troubles.values() if worst and each.rule.class_ == worst.rule.class_]
        run_failure = worst.failure("run", related[:3]) if worst else None
        # make also stops when a program that it ran fails.
        build_failure = self.build.failure() if self.build.has_error or not run_failure else None
        load = self.load if self._counts() else self.previous
        if load.splits and load.splits.line.number > self.last_line and load.splits.line.text[-1].isdigit():
            load.splits = None  # the log may end inside the number
        return LogFacts(
            load=load,
            devices=self.devices,
            list_is_closed=self.last_known_line > load.last_weights_line,
            failure=build_failure or run_failure,
            device_failure=self.no_device.failure("run") if self.no_device else None,
            no_gpu=self.no_gpu,
            ran=self.ran,
            timings=self.timings,
        )

    def _counts(self) -> bool:
        """A vocabulary or a draft model is loaded beside the model, and says nothing of where that is."""
        return not (self.load.vocab_only or self.in_draft)

    def _next_load(self, line: Line) -> Load:
        """Begin another load. In our own log, what follows a real load is read into one that is thrown away."""
        if self.own and self.load.is_real:
            self.sealed = True
            return Load()
        if self._counts() and self.load.weights:
            self.previous = self.load
        self.in_draft = self.in_draft and not self.load.is_real
        self.load, self.troubles_are_old = Load(start=line), True
        return self.load

    def _load_before_context(self, line: Line) -> Load:
        """The load that a line about weights belongs to, in a log that was cut and shows no start."""
        return self._next_load(line) if self.load.splits or self.load.kv_cache else self.load

    def _recovered(self) -> None:
        self.troubles, self.build = {}, build_failures.BuildReader()

    # Loads

    @_on("loaded meta data", r"llama_model_loader: loaded meta data with .* tensors from (.*?)(?: \(version .*)?$")
    @_on(
        "(?:cpp|load_model): loading model",
        r"(?:llama\.cpp: loading model from |(?:srv +)?load_model: loading model ')(.*?)'?$",
    )
    @_on("starting ollama", _OLLAMA + r"starting ollama engine()")
    def start(self, match: Match, line: Line) -> None:
        self._next_load(line).path = match[1]
        self.in_draft = self.in_draft and "loaded meta data" in match[0]

    @_on("loading draft", r"\w+: loading draft model")
    def draft(self, match: Match, line: Line) -> None:
        if not self.own and self.load.is_real:
            self._next_load(line)
            self.in_draft = True

    @_on("vocab only", r"llama_model_load: vocab only")
    def vocab_only(self, match: Match, line: Line) -> None:
        self.load.vocab_only = True

    @_on(": n_vocab ", r"(?:print_info|llm_load_print_meta|llama_model_load_internal): (n_vocab) += (\d{1,9})$")
    @_on(": n_embd ", r"(?:print_info|llm_load_print_meta|llama_model_load_internal): (n_embd) += (\d{1,9})$")
    @_on(": n_layer ", r"(?:print_info|llm_load_print_meta|llama_model_load_internal): (n_layer) += (\d{1,9})$")
    @_on(": arch ", r"(?:print_info|llm_load_print_meta): (arch) += (\S+)$")
    def shape(self, match: Match, line: Line) -> None:
        self.load.shape[match[1]] = match[2]

    @_on("file size", r"print_info: file size += " + _SIZE)
    def file_size(self, match: Match, line: Line) -> None:
        self.load.file_bytes = _bytes(match)

    @_on("assigned to", rf"load_tensors: layer +{_N} assigned to device ([^,(\s]+(?:\(\S*\))?)")
    def assignment(self, match: Match, line: Line) -> None:
        load = self._next_load(line) if self.load.weights else self.load
        if len(load.assigned) < _MAX_NAMES:
            load.assigned[int(match[1])] = Target(match[2], line)

    @_on("type overrid", r"[Tt]ensor (\S+) (?:\(.{0,40}\) )?buffer type overridd?en to (\S+)")
    def override(self, match: Match, line: Line) -> None:
        if len(self.load.overridden) < _MAX_NAMES:
            self.load.overridden[match[1]] = Target(match[2], line)

    @_on("overridden by", r"llama_model_loader: tensor '.*' overridden by ")
    @_on("extra GGUF", r"llama_model_loader: appended extra GGUF shard")
    def foreign_tensors(self, match: Match, line: Line) -> None:
        self.load.foreign_tensors = line

    @_on("unused tensor", r"model has unused tensor (\S+) ")
    def unused(self, match: Match, line: Line) -> None:
        if len(self.load.unused) < _MAX_NAMES:
            self.load.unused.add(match[1])

    @_on("offloaded ", rf"(?:{_LOADER}|{_OLLAMA})offloaded (?P<claimed>\d{{1,9}})/(?P<total>\d{{1,9}}) layers to GPU")
    def claim(self, match: Match, line: Line) -> None:
        load = self._next_load(line) if self.load.total is not None else self.load
        load.claim, load.total = Number(int(match["claimed"]), line), int(match["total"])

    @_on("internal: .*offloading", rf"llama_model_load_internal: (?:\[\w+\] )?offloading {_N} layers to GPU")
    def claim_of_2023(self, match: Match, line: Line) -> None:
        self.load.claim = Number(int(match[1]), line)

    @_on("internal: .*offloading", r"llama_model_load_internal: (?:\[\w+\] )?offloading output layer to GPU")
    def output_claim_of_2023(self, match: Match, line: Line) -> None:
        self.load.output_claimed = True

    # Buffers

    @_on("model weights", _OLLAMA_DEBUG + "model weights")
    @_on("kv cache", _OLLAMA_DEBUG + "kv cache")
    def tried_layout(self, match: Match, line: Line) -> None:
        """Ollama's dry runs have real sizes."""

    @_on("(?:tensors|internal): .*buffer size", rf"{_LOADER}(?P<name>\S.{{0,120}}?)(?: model)? buffer size = +{_SIZE}")
    @_on("model weights", rf'{_OLLAMA}model weights\\?" (?:buffer|device)=(?P<name>\S+) size=\\?"{_SIZE}')
    def weights(self, match: Match, line: Line) -> None:
        self._add_weights(match["name"], match, line)

    @_on("mem required", rf"{_LOADER}mem required += +{_SIZE}")
    @_on("system memory used", rf"{_LOADER}system memory used += +{_SIZE}")
    def host_weights_of_2023(self, match: Match, line: Line) -> None:
        self._add_weights("CPU", match, line)

    @_on("VRAM used", rf"{_LOADER}(?:\[(?P<api>\w+)\] )?(?:total )?VRAM used *[:=] +{_SIZE}")
    def device_weights_of_2023(self, match: Match, line: Line) -> None:
        if match["api"] == "opencl" or self.cuda_prefix == "OpenCL":
            self._add_weights("OpenCL", match, line)
        else:
            self._add_weights(f"{self.cuda_prefix}0", match, line)

    @_on("allocated 'data", r"ggml_metal_add_buffer: allocated 'data *' buffer, size = +" + _SIZE)
    def metal_weights_of_2023(self, match: Match, line: Line) -> None:
        _add(self.load.weights, "Metal", match, line)

    def _add_weights(self, name: str, match: Match, line: Line) -> None:
        load = self._load_before_context(line)
        was_real = load.is_real
        _add(load.weights, name, match, line)
        load.last_weights_line = line.number
        load.names_buffers = "buffer size" in match[0]
        # The word `model` came in late 2024, with the loader that leaves a tensor on the host if a device refuses it.
        load.whole_layers = match.groupdict().get("loader") != "load_tensors" and "model buffer" not in match[0]
        if load.is_real and not was_real and not self.in_draft:
            self._recovered()

    @_on(
        "(?:KV|RS|state) buffer size",
        rf"(?:llama_\w+|init): +(?P<name>[^\s=:][^=:]{{0,120}}?) +(?:KV|RS|DSV4 \S+ state) buffer size = +{_SIZE}",
    )
    @_on("kv cache", rf'{_OLLAMA}kv cache\\?" device=(?P<name>\S+) size=\\?"{_SIZE}')
    def kv_cache(self, match: Match, line: Line) -> None:
        _add(self.load.kv_cache, match["name"], match, line)

    @_on("reserve: graph", rf"sched_reserve: graph.{{0,80}} splits = (?:\d+ / )?{_N},")
    @_on(
        "graph splits",
        rf"(?:llama_\w+|sched_reserve): graph splits = (?:\d+ \(with bs=\d+\), )?{_N}(?: \(with bs=1\))?$",
    )
    def splits(self, match: Match, line: Line) -> None:
        self.load.splits = Number(int(match[1]), line)
        self.sealed = self.own and self.load.is_real
        # The context stands, so an allocation that failed on the way had a fallback.
        if self.troubles:
            self.troubles = {rule: each for rule, each in self.troubles.items() if rule not in run_failures.MEMORY}

    # Devices

    @_on("using device", r"llama_\w+: using device (\S+) \((.*?)\)(?: \((?:unknown id|[\w:.-]+)\))? - \d+ MiB free")
    @_on(": - device ", r"llama_\w+: - device \d+: (\S+) \((.*)\)$")
    def used_device(self, match: Match, line: Line) -> None:
        is_cpu = match[1] in self.devices and self.devices[match[1]].is_cpu
        self._describe(match[1], Described(match[2], line, is_cpu))

    @_on("MiB free", r"(?:cmn +\w+:)? +- (\w+) *: (.*) \(\d+ MiB, \d+ MiB free\)")
    def listed_device(self, match: Match, line: Line) -> None:
        self.used_device(match, line)

    @_on(" devices", r"ggml_(?:cuda_init|init_cublas): found \d+ (CUDA|ROCm) devices")
    @_on("GPU acceleration", r"\w+: using (CUDA|ROCm|OpenCL) for GPU acceleration")
    def api(self, match: Match, line: Line) -> None:
        self.cuda_prefix = match[1]

    @_on("Device ", r"(?<!\S)Device (\d{1,3}): (.+?)(?:, (?:compute capability|gfx).*)?$")
    def cuda_device(self, match: Match, line: Line) -> None:
        self._describe(f"{self.cuda_prefix}{match[1]}", Described(match[2], line))

    @_on(r"\| uma", r"(?:ggml_vulkan: (?:(\d{1,3}) =|Using)|Vulkan(\d{1,3}):) (.+?) \| uma")
    def vulkan_device(self, match: Match, line: Line) -> None:
        self._describe(f"Vulkan{match[1] or match[2] or 0}", Described(match[3], line))

    @_on("type is CPU", r"ggml_vulkan: Warning: Device type is CPU")
    def vulkan_cpu(self, match: Match, line: Line) -> None:
        listed = [(each.line.number, name) for name, each in self.devices.items() if "| uma" in each.line.text]
        for _, name in sorted(listed)[-1:]:
            self.devices[name] = self.devices[name]._replace(is_cpu=True)

    @_on(r"\]\|", r"\| *(\d{1,3})\| *\[[\w ]+:(cpu|gpu|acc):\d+\]\| *([^|]+?) *\|")
    def sycl_device(self, match: Match, line: Line) -> None:
        self._describe(f"SYCL{match[1]}", Described(match[3], line, match[2] != "gpu"))

    @_on("default device", r"ggml_metal_init: picking default device: (.+)")
    def metal_device(self, match: Match, line: Line) -> None:
        self._describe("Metal", Described(match[1], line))

    def _describe(self, name: str, described: Described) -> None:
        if len(self.devices) < 1000:
            self.devices[name] = described

    # Signs of life

    @_on("model loaded", r"(?:main|srv +\w+): model loaded")
    def loaded(self, match: Match, line: Line) -> None:
        self.ran = line
        self._recovered()

    @_on(" \u00b1 ", r"\| +(?:pp|tg) ?\d+.{0,20}\| +[\d.,]+ \u00b1 ")
    @_on(r"\[ Prompt: ", r"\[ Prompt: [\d.,]+ t/s")
    def result(self, match: Match, line: Line) -> None:
        self.ran = line

    @_on(
        "eval time",
        r"(?:slot print_timing: [^=]{0,40}\||\w+:|^) *(prompt )?eval time = +"
        r"(\d{1,12}[.,]\d+) ms / +(\d{1,9}) (?:tokens|runs)",
    )
    def timing(self, match: Match, line: Line) -> None:
        phase = "prompt" if match[1] else "eval"
        self.timings |= {f"{phase}_ms": float(match[2].replace(",", ".")), f"{phase}_tokens": int(match[3])}
        self.troubles.pop(run_failures.TOO_LONG, None)
        self.ran = line


def _bytes(match: Match) -> float:
    return float(match["size"].replace(",", ".")) * _UNITS[match["unit"]]


def _add(buffers: dict[str, Buffer], name: str, match: Match, line: Line) -> None:
    if name in buffers or len(buffers) < 1000:
        buffer = buffers.setdefault(name, Buffer(line))
        decimals = len(match["size"].replace(",", ".").partition(".")[2])
        buffer.bytes += _bytes(match)
        buffer.rounding += _UNITS[match["unit"]] / 10**decimals / 2


_ALL_FORMATS = Sieve((each.clue, each) for each in _FORMATS)
_TIMINGS = Sieve((each.clue, each) for each in _FORMATS if each.handler is _Reader.timing)
_RULES = Sieve((rule.pattern, rule) for rule in (*run_failures.FATAL, *run_failures.NO_DEVICE))
_PAST_WEIGHTS = any_of(_AFTER_WEIGHTS)
_CLUES = sorted({each.clue for each in _FORMATS})
_WANTED = any_of((*_CLUES, *run_failures.PATTERNS, *build_failures.PATTERNS, _NO_GPU.pattern))
