"""What a trace or the scheduler's dump says, before anything is concluded from it."""

import re
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import NamedTuple

from harness.parsers import device_names
from harness.parsers.lines import Line, Log, Origin, any_of, scan
from harness.schema.observation import GraphLine, LoadLine, OpenedFile, OperationLine, UnusableLine, WeightsLine

SUFFIX = ".trace.jsonl"

# The dump cuts an operation's name to 10 characters, and a backend's to 5.
_NODE = re.compile(r"node # *\d+ \( *(\w+)\): +(.*?) \( *\w+\) \[ *([^\s\]]+)[^\]]*\]( use=\d+,c=0)?")
_PRODUCT = re.compile(r"MUL_MAT(_ID)?")
_ATTENTION = re.compile(r"FLASH_ATTN(_EXT)?|SOFT_MAX|SSM_SCAN|RWKV_WKV\d|GATED_\w+")
_FIRST_KEY = re.compile(r'\{"(\w+)"')
_ADAPTER = re.compile(r".*\.lora_[ab]")


@dataclass(frozen=True)
class Node:
    operation: str
    name: str
    on_host: bool
    line: Line
    count: int = 1
    """A trace lists the like nodes of all layers as one."""
    weight: str = ""

    @property
    def is_attention(self) -> bool:
        return bool(_ATTENTION.fullmatch(self.operation) or (self.is_product and self.name.startswith("kq")))

    @property
    def is_product(self) -> bool:
        return bool(_PRODUCT.fullmatch(self.operation))


def last_graph(log: Log, origin: Origin) -> list[Node]:
    """Read what GGML_SCHED_DEBUG=2 prints. Graphs for reserving, warming up and the prompt come before decoding's."""
    nodes: list[Node] = []
    for line in scan(log, any_of(["## SPLIT #0:", "node #"]), origin):
        if line.from_logger and line.text.startswith("## SPLIT #0:"):
            nodes = []
        elif line.from_logger and (node := _NODE.match(line.text)) and not node[4]:  # c=0 is not computed
            nodes.append(Node(node[1], node[2], device_names.is_host(node[3]), line))
    return nodes


class Weights(NamedTuple):
    facts: WeightsLine
    line: Line


@dataclass
class Graph:
    facts: GraphLine
    line: Line
    nodes: list[Node] = field(default_factory=list)


@dataclass
class TracedModel:
    """One load of one GGUF. A draft model and a projector are models too."""

    id: str
    files: tuple[OpenedFile, ...]
    cwd: str
    weights: list[Weights] = field(default_factory=list)
    graphs: list[Graph] = field(default_factory=list)

    @property
    def given_path(self) -> str:
        return self.files[0].path if self.files else ""

    @property
    def path(self) -> str:
        return self.given_path and str(PurePosixPath(self.cwd, self.given_path))

    @property
    def is_adapter(self) -> bool:
        return any(_ADAPTER.fullmatch(name) for each in self.weights for name, _ in each.facts.tensors[:8])


@dataclass
class Trace:
    """It is read piece by piece, so that `watch` can follow a trace as it grows."""

    filename: str
    loads: dict[str, TracedModel] = field(default_factory=dict)
    stray_graphs: list[Graph] = field(default_factory=list)
    """Graphs with weights from no load that the trace shows."""
    unusable: str | None = None
    """Why a ggml in the program could not be traced."""
    _bad_line: int | None = None
    _graph: Graph | None = None
    """The graph whose operations are being read."""
    _lines: int = 0
    _rest: str = ""

    @property
    def models(self) -> list[TracedModel]:
        return [model for model in self.loads.values() if model.weights and not model.is_adapter]

    @property
    def damage(self) -> str | None:
        if self._bad_line:
            return f"line {self._bad_line} of the trace cannot be read"
        return "the trace ends in the middle of a report" if self._rest or self._graph else None

    def model_at(self, path: str | None) -> TracedModel | None:
        """Return the first load of the file that the program was given as `path`."""
        return next((model for model in self.models if model.given_path == path), None)

    def add(self, text: str) -> None:
        *lines, self._rest = (self._rest + text).split("\n")
        for line in lines:
            self._lines += 1
            try:
                self._read(line)
            except (ValueError, KeyError):
                self._bad_line, self._graph = self._bad_line or self._lines, None

    def _read(self, text: str) -> None:
        kind = (first := _FIRST_KEY.match(text)) and first[1]
        # A citation ends before the ids and the long lists.
        line = Line(self.filename, self._lines, re.sub(r',"models?":.*', "}", text[:400]))
        if self._graph and kind != "operation":
            self._bad_line, self._graph = self._bad_line or self._lines, None
        if kind == "load":
            load = LoadLine.model_validate_json(text)
            self.loads.setdefault(load.load, TracedModel(load.load, load.files, load.cwd))
        elif kind == "weights":
            weights = WeightsLine.model_validate_json(text)
            self.loads[weights.model].weights.append(Weights(weights, line))
        elif kind == "graph":
            self._graph = Graph(GraphLine.model_validate_json(text), line)
        elif kind == "operation" and self._graph:
            self._add_node(self._graph, OperationLine.model_validate_json(text), line)
        else:
            found = UnusableLine.model_validate_json(text)
            self.unusable = f"{found.unusable} ({found.path})"

    def _add_node(self, graph: Graph, said: OperationLine, line: Line) -> None:
        on_host = device_names.is_host(said.backend)
        graph.nodes.append(Node(said.operation, said.node, on_host, line, said.count, said.weight))
        if len(graph.nodes) == graph.facts.groups:
            self._graph = None
            for model in graph.facts.models:
                self.loads[model].graphs.append(graph)
            if not graph.facts.models:
                self.stray_graphs.append(graph)


def read_trace(log: Log) -> Trace:
    trace = Trace(log.name)
    for piece in log.pieces:
        trace.add(piece)
    return trace
