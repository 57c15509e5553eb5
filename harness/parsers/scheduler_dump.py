"""The graph that ggml's scheduler prints with GGML_SCHED_DEBUG=2."""

import re
from dataclasses import dataclass

from harness.parsers import device_names
from harness.parsers.lines import Line, Log, Origin, any_of, scan

# The dump cuts an operation's name to 10 characters, and a backend's to 5.
_NODE = re.compile(r"node # *\d+ \( *(\w+)\): +(.*?) \( *\w+\) \[ *([^\s\]]+)[^\]]*\]( use=\d+,c=0)?")
_PRODUCT = re.compile(r"MUL_MAT(_ID)?")
_ATTENTION = re.compile(r"FLASH_ATTN(_EXT)?|SOFT_MAX|SSM_SCAN|RWKV_WKV\d|GATED_\w+")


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
    """Graphs are dumped for reserving memory, for warming up and for the prompt. The last is for decoding."""
    nodes: list[Node] = []
    for line in scan(log, any_of(["## SPLIT #0:", "node #"]), origin):
        if line.from_logger and line.text.startswith("## SPLIT #0:"):
            nodes = []
        elif line.from_logger and (node := _NODE.match(line.text)) and not node[4]:  # c=0 is not computed
            nodes.append(Node(node[1], node[2], device_names.is_host(node[3]), line))
    return nodes
