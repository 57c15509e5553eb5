"""Reads llama.cpp's log formats, from 2023 to today, into facts in one pass."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator

from harness.parsers import build_failures, device_lines, server_log
from harness.parsers.device_lines import NO_GPU, DeviceReader, ExtraReader
from harness.parsers.lines import Format, Formats, Handler, Line, Log, Match, Origin, Search, Sieve, any_of, scan
from harness.parsers.log_facts import Buffer, Load, LogFacts, Number, Target
from harness.parsers.settings_shown import Run
from harness.parsers.troubles import RUN_PATTERNS, Settings, TroubleReader
from harness.parsers.wording import Program, program_in

IMITATION = re.compile(
    rb"\n[\d. IWED]{0,24}(?:llm_|llama\w*:|load_tensors|ggml_\w+:|print_info|sched_reserve|tensor \S+ \("
    rb"|model has unused|## SPLIT|node #|(?:cmn|srv|slot) .*: |\w+: .*buffer size"
    rb"|(?:clip|mtmd)_\w+: | *- \w+ *: .* MiB| *Device \d+: |time=)"
)
"""Text that could pass for a line of the log, if llama.cpp copied it there."""

_MAX_NAMES = 200_000
_SAMPLE = 1 << 16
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

_FORMATS = Formats()
_on = _FORMATS.on


def read_facts(log: Log, origin: Origin = "foreign") -> LogFacts:
    """Read a log. The last real load counts in a foreign log, and the first in the log of our own run.

    Once a server has loaded its model, no later line changes that load: at `-v` it may be part of a prompt.
    """
    reader = _Reader(origin)
    for line in scan(Log(log.name, reader.watching(log.pieces)), _WANTED, origin, reader.after_block):
        reader.read(line)
    return reader.facts()


class _Reader:
    """Reads loads and failures, and passes lines about devices and servers to their own readers."""

    def __init__(self, origin: Origin) -> None:
        self.own = origin != "foreign"
        self.load = Load()
        self.previous = Load()
        self.sealed = False
        self.in_draft = False
        self.device_reader = DeviceReader()
        self.devices = self.device_reader.devices
        """The load's devices. A copy once the load is closed, because later lines may be about the next server."""
        self.servers = server_log.ServerReader(self._describe_load)
        self.extras = ExtraReader()
        self.draft_reader: _Reader | None = None
        self.earlier_end = self.last_line = self.last_known_line = 0
        self.troubles = TroubleReader(self.own, self._settings, self._run)
        self.origin = origin
        self.program: Program = "harness" if self.own else "llama.cpp"
        self.pinned: dict[str, None] = {}
        self.may_be_a_draft = False
        self.no_gpu: Line | None = None
        self.ran: Line | None = None
        self.timings: dict[str, float] = {}

    def watching(self, pieces: Iterable[str]) -> Iterator[str]:
        """Pass a log's pieces on, and tell from its start which program wrote it."""
        for count, piece in enumerate(pieces):
            if count < 2 and self.program == "llama.cpp":
                self.program = program_in(f"{piece[:_SAMPLE]}\n{piece[-_SAMPLE:]}")
            yield piece

    def read(self, line: Line) -> None:
        self.last_line, text = line.number, line.text
        if (draft := self.draft_reader) and not (draft.load.splits or draft.ran):
            draft.read(line)
        if line.from_logger:
            is_closed = self.servers.load_is_closed
            if is_closed and self.devices is self.device_reader.devices:
                self.devices = dict(self.devices)
            formats = _AFTER_OWN_LOAD if self.sealed else _AFTER_LOAD if is_closed else _ALL_FORMATS
            for reader, (_, regex, handler) in formats.sift(text):
                # In our own log a fact starts its line. Further along, it is something that the line quotes.
                if match := regex.match(text) if self.own else regex.search(text):
                    self.last_known_line = line.number
                    handler(getattr(self, reader) if reader else self, match, line)
                    return
        if NO_GPU.search(text):
            self.no_gpu = line
        if self.troubles.read(line, self.load.is_real, self.servers.is_down):
            self.last_known_line = line.number

    def after_block(self, search: Search) -> None:
        if not self.own:
            self.troubles.look_for_unknown(search, self._judged_load().is_real)
        if self.load.weights and self.last_known_line <= self.load.last_weights_line:
            later = (line.number for line in search(_PAST_WEIGHTS) if line.number > self.last_known_line)
            self.last_known_line = next(later, self.last_known_line)

    def facts(self) -> LogFacts:
        load, server = self._judged_load(), self.servers.facts()
        if load.splits and load.splits.line.number > self.last_line and load.splits.line.text[-1].isdigit():
            load.splits = None  # the log may end inside the number
        return LogFacts(
            load=load,
            devices=self.devices,
            list_is_closed=self.last_known_line > load.last_weights_line,
            failure=self.troubles.failure(self.program),
            device_failures={
                backend: each.failure("run", (), self.program) for backend, each in self.troubles.no_device.items()
            },
            no_gpu=self.no_gpu,
            ran=self.ran,
            timings=self.timings,
            server=server,
            program=self.program,
            warnings=self.troubles.warnings_about(load, self.earlier_end),
            unknown_errors=self._unknown_errors(load),
            failed_requests=self.troubles.failed_requests(),
            failed_tries=self.troubles.failed_tries(self.program),
            pinned_buffers=tuple(self.pinned),
            draft=self.draft_reader.facts() if self.draft_reader else None,
            projector=tuple(self.extras.projector),
            adapters=self.extras.adapters,
        )

    def _unknown_errors(self, load: Load) -> tuple[Line, ...]:
        logged, alive = self.troubles.logged_error, max(load.last_weights_line, self.ran.number if self.ran else 0)
        worded = () if load.is_real else self.troubles.worded_errors
        return tuple(sorted({each for each in (*worded, logged) if each and each.number > alive}))

    def _judged_load(self) -> Load:
        if self.may_be_a_draft:
            return Load()
        return self.load if self._counts() else self.previous

    def _describe_load(self) -> Hashable:
        """Return what two loads must share to have the same placement."""
        load = self._judged_load()
        devices = frozenset((name, each.description, each.is_cpu) for name, each in self.devices.items())
        counts = tuple(each and each.value for each in (load.claim, load.splits))
        return _placement(load), frozenset(load.kv_cache), devices, counts, bool(load.foreign_tensors)

    def _settings(self) -> Settings:
        """Return all that tells two starts apart. It is empty if no weights were loaded."""
        load, extras = self._judged_load(), self.extras
        shown: dict[str, Hashable] = {"placement": _placement(load), **load.shape}
        shown |= {name: buffer.bytes for name, buffer in load.kv_cache.items()}
        if load.splits:
            draft = self.draft_reader and self.draft_reader._settings()
            projector = extras.projector[0].name if extras.projector else None
            shown["the rest"] = (load.splits.value, draft, projector, *extras.adapters)
        return frozenset(shown.items() if load.is_real else ())

    def _run(self) -> Run:
        return Run(self.load, self.devices, self.extras.projector, self.servers.load_is_closed)

    def _counts(self) -> bool:
        """Whether the current load is the model's. A vocabulary or a draft model says nothing of where the model is."""
        return not (self.load.vocab_only or self.in_draft)

    def _next_load(self, line: Line, is_draft: bool = False) -> Load:
        """Begin another load. In our own log, a load that follows a real load is discarded."""
        if self.own and self.load.is_real:
            self.sealed = True
            return Load()
        self.troubles.note_next_load()
        if self._counts() and self.load.weights:
            self.previous = self.load
        if self.load.is_real and not is_draft:  # another process, whose projector and draft model are its own
            self.troubles.note_other_start()
            self.earlier_end, self.may_be_a_draft = self.load.last_weights_line, False
            self.extras, self.draft_reader = ExtraReader(), None
        self.in_draft = self.in_draft and not self.load.is_real
        self.load = Load(start=line)
        return self.load

    # Loads

    @_on("loaded meta data", r"llama_model_loader: loaded meta data with .* tensors from (.*?)(?: \(version .*)?$")
    @_on(
        "(?:cpp|load_model): loading model",
        r"(?:llama\.cpp: loading model from |(?:srv +)?load_model: loading model ')(.*?)'?$",
    )
    @_on("starting ollama", _OLLAMA + r"starting ollama engine()")
    def start(self, match: Match, line: Line) -> None:
        self.servers.note_load_start(line, "load_model:" in match[0], self.troubles.has_crashed)
        self.devices = self.device_reader.devices
        self._next_load(line).path = match[1]
        self.in_draft = self.in_draft and "loaded meta data" in match[0]
        if not self.in_draft and (self.ran or "load_model:" in match[0]):
            self.troubles.note_other_start()

    @_on("loading draft", r"\w+: loading draft model")
    def draft(self, match: Match, line: Line) -> None:
        self.draft_reader = _Reader(self.origin)
        self.draft_reader.devices.update(self.devices)
        if not self.own:
            self._next_load(line, is_draft=True)
            self.in_draft = True

    @_on("implementation 'draft-[sed]", r"adding speculative implementation 'draft-(?:simple|eagle|dflash|dspark)")
    def drafting(self, match: Match, line: Line) -> None:
        """A log that shows a draft model at work, and not the start of its load, began within that load."""
        self.may_be_a_draft = not (self.own or self.draft_reader)

    @_on("_Host +(?:compute|output) buffer", r"\w+: +(\w{1,40}_Host) +(?:compute|output) buffer size")
    def pinned_buffer(self, match: Match, line: Line) -> None:
        if len(self.pinned) < 10:
            self.pinned[match[1]] = None

    @_on("vocab only", r"llama_model_load: vocab only")
    def vocab_only(self, match: Match, line: Line) -> None:
        self.load.vocab_only = True

    @_on(": n_vocab ", r"(?:print_info|llm_load_print_meta|llama_model_load_internal): (n_vocab) += (\d{1,9})$")
    @_on(": n_embd ", r"(?:print_info|llm_load_print_meta|llama_model_load_internal): (n_embd) += (\d{1,9})$")
    @_on(": n_layer ", r"(?:print_info|llm_load_print_meta|llama_model_load_internal): (n_layer) += (\d{1,9})$")
    @_on(": arch ", r"(?:print_info|llm_load_print_meta): (arch) += (\S+)$")
    @_on("(?:context|model): (?:n_ctx|n_ubatch|flash_attn) ", r"llama_\w+: (n_ctx|n_ubatch|flash_attn) += (\w+)$")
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
        """Ignore a layout that Ollama only tries. Its lines have real sizes."""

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
        prefix = self.device_reader.cuda_prefix
        self._add_weights("OpenCL" if match["api"] == "opencl" or prefix == "OpenCL" else f"{prefix}0", match, line)

    @_on("allocated 'data", r"ggml_metal_add_buffer: allocated 'data *' buffer, size = +" + _SIZE)
    def metal_weights_of_2023(self, match: Match, line: Line) -> None:
        _add(self.load.weights, "Metal", match, line)

    def _add_weights(self, name: str, match: Match, line: Line) -> None:
        # A log that was cut shows no start of the load.
        load = self._next_load(line) if self.load.splits or self.load.kv_cache else self.load
        was_real = load.is_real
        _add(load.weights, name, match, line)
        load.last_weights_line = line.number
        load.names_buffers = "buffer size" in match[0]
        # The word `model` came in late 2024, with the loader that leaves a tensor on the host if a device refuses it.
        load.whole_layers = match.groupdict().get("loader") != "load_tensors" and "model buffer" not in match[0]
        if load.is_real and not was_real and not self.in_draft:
            self.troubles.note_weights()

    @_on(
        "(?:KV|RS|state) buffer size",
        rf"(?:llama_\w+|init): +(?P<name>RPC\d*\[\S+\]|[^\s=:][^=:]{{0,120}}?) +(?:KV|RS"
        rf"|DSV4 \S+ state) buffer size = +{_SIZE}",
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
        self.troubles.note_context()

    # Signs of life

    @_on("model loaded", r"(?:main|srv +\w+): model loaded")
    def loaded(self, match: Match, line: Line) -> None:
        self.ran, self.sealed = line, self.own
        self.servers.note_loaded(line)
        self.troubles.note_loaded()

    @_on(" \u00b1 ", r"\| +(?:pp|tg) ?\d+.{0,20}\| +[\d.,]+ \u00b1 ")
    @_on(r"\[ Prompt: ", r"\[ Prompt: [\d.,]+ t/s")
    def result(self, match: Match, line: Line) -> None:
        self.ran = line

    @_on(server_log.TIMING_CLUE, server_log.TIMING)
    def timing(self, match: Match, line: Line) -> None:
        timing = server_log.parse_timing(match)
        self.timings |= {f"{timing.phase}_ms": timing.ms, f"{timing.phase}_tokens": timing.tokens}
        self.servers.note_timing(timing, line)
        # llama.cpp's tools print these totals as they exit, also after a failure. A binding prints them for each reply.
        if self.program != "llama.cpp" or "_perf_" not in match[0]:
            self.troubles.note_answer()
        self.ran = line


def _placement(load: Load) -> Hashable:
    weights = frozenset((name, buffer.bytes) for name, buffer in load.weights.items())
    return load.path, weights, hash(frozenset((name, target.name) for name, target in load.overridden.items()))


def _bytes(match: Match) -> float:
    return float(match["size"].replace(",", ".")) * _UNITS[match["unit"]]


def _add(buffers: dict[str, Buffer], name: str, match: Match, line: Line) -> None:
    if name in buffers or len(buffers) < 1000:
        buffer = buffers.get(name) or buffers.setdefault(name, Buffer(line))
        size, unit = match["size"].replace(",", "."), _UNITS[match["unit"]]
        buffer.bytes += float(size) * unit
        buffer.rounding += unit / 10 ** len(size.partition(".")[2]) / 2


_TABLES = {
    "": _FORMATS,
    "device_reader": device_lines.FORMATS,
    "servers": server_log.FORMATS,
    "extras": device_lines.EXTRAS,
}
"""The formats of each reader, by the attribute that holds that reader."""
_ENTRIES = [(reader, each) for reader, formats in _TABLES.items() for each in formats]
_KEEP_A_LOAD = (_Reader.start, _Reader.loaded, _Reader.result, _Reader.timing, ExtraReader.projector_fallback)
"""The methods that leave a closed load as it is. With --no-warmup, a projector warns only at its first image."""


def _sieve(applies: Callable[[str, Handler], bool]) -> Sieve[tuple[str, Format]]:
    return Sieve((each.clue, (reader, each)) for reader, each in _ENTRIES if applies(reader, each.handler))


_ALL_FORMATS = _sieve(lambda reader, handler: True)
_AFTER_LOAD = _sieve(lambda reader, handler: reader in ("device_reader", "servers") or handler in _KEEP_A_LOAD)
_AFTER_OWN_LOAD = _sieve(lambda reader, handler: reader == "extras" or handler in (_Reader.timing, _Reader.draft))
_PAST_WEIGHTS = any_of(_AFTER_WEIGHTS)
_CLUES = sorted({each.clue for _, each in _ENTRIES})
_WANTED = any_of((*_CLUES, *RUN_PATTERNS, *build_failures.PATTERNS, NO_GPU.pattern))
