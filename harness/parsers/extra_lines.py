"""Reads the lines about a projector and about LoRA adapters, which are loaded beside the model."""

from harness.parsers.line_formats import Formats, Match
from harness.parsers.lines import Line
from harness.parsers.log_facts import Target

FORMATS = Formats()
_on = FORMATS.on

_MOST = 100


class ExtraReader:
    def __init__(self) -> None:
        self.projector: list[Target] = []
        """The backend of each of its encoders, and the CPU if that backend lacks an operation."""
        self.adapters: dict[str, list[Target]] = {}
        """The buffers of each adapter, by its path."""

    @_on("using \\S+ backend", r"(?:clip_\w+: CLIP|(?:mtmd_\w+|init_backends?)(?:::\w+)?:) using (\S+) backend")
    def projector_backend(self, match: Match, line: Line) -> None:
        self.projector = [*self.projector[-_MOST:], Target(match[1], line)]

    @_on("uses unsupported operators", r"\w+: WARNING: the (?:mmproj|CLIP) graph uses unsupported operators")
    @_on("current backend; falling", r"\w+: flash attention is not supported by the current backend; falling back")
    def projector_fallback(self, match: Match, line: Line) -> None:
        if self.projector:
            self.projector = [*self.projector[-_MOST:], Target("CPU", line)]

    @_on("loading lora", r"\w+: loading lora adapter from '(.*)' \.\.\.")
    def adapter(self, match: Match, line: Line) -> None:
        if len(self.adapters) < _MOST:
            self.adapters.pop(match[1], None)
            self.adapters[match[1]] = []

    @_on("LoRA buffer", r"\w+: +(\S+) LoRA buffer size")
    def adapter_buffer(self, match: Match, line: Line) -> None:
        for buffers in list(self.adapters.values())[-1:]:
            buffers[_MOST:] = [Target(match[1], line)]
