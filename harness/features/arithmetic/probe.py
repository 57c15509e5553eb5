"""Two ways to have llama.cpp compute the logits of planned batches: the preloaded probe, and llama-server."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from harness.features.arithmetic.checks.plan import Batch, Token, place_in_text, tokens_of
from harness.features.arithmetic.distances import Logits, Node
from harness.parsers.server_answers import COMPLETION, shape_of
from harness.programs.endpoint import Endpoint
from harness.system.files import read_fact

PROBE_VARIABLE, VARIANT_VARIABLE = "HARNESS_PROBE_FOLDER", "HARNESS_PROBE_VARIANT"
_MOST_PROBABILITIES = 16384  # about 100 bytes of JSON each
_ONLY_THE_LAST = 1 << 30
_LOWEST = -80.0  # the server reports a probability of 0 as the lowest float


class Computed(NamedTuple):
    logits: Logits
    scenarios: list[str]
    """The scenario of each row."""
    backends: frozenset[tuple[str, ...]] = frozenset()
    """The backend, the operation and the name of each matrix product and attention. A server does not tell."""
    nodes: tuple[Node, ...] = ()
    tokens: tuple[int, ...] = ()
    """What was decoded, in the order of the batches."""
    rows: tuple[Token, ...] = ()
    library: str | None = None
    """The file that the CPU backend came from."""


class Request(NamedTuple):
    text: str
    batches: Sequence[Batch]
    stride: int
    watched: str | None = None
    """The scenario whose operations are wanted one by one."""

    @property
    def planned(self) -> list[Token]:
        return [token for batch in self.batches for token in tokens_of(batch, self.stride)]


def write_request(folder: Path, request: Request) -> None:
    """Write the files that native/probe.c reads."""
    lines = []
    for batch in request.batches:
        tokens = list(tokens_of(batch, request.stride))
        lines += [(len(tokens), batch.scenario == request.watched), *tokens]
    (folder / "plan").write_text("".join(" ".join(str(int(number)) for number in line) + "\n" for line in lines))
    (folder / "text").write_text(request.text, encoding="utf-8")


def read_probe(folder: Path, request: Request) -> Computed | None:
    """Return what the probe wrote, or None if it did not finish."""
    if not (folder / "done").is_file():
        return None
    backends, nodes = (
        [tuple(line.split("\t")) for line in (folder / name).read_text(errors="replace").split("\n")[:-1]]
        for name in ("backends", "nodes")
    )
    return Computed(
        np.fromfile(folder / "logits", np.float32).reshape(-1, int((folder / "done").read_text())),
        [each.scenario for each in request.batches for token in tokens_of(each, request.stride) if token.has_logits],
        frozenset(backends),
        tuple(Node(name, description, np.frombuffer(bytes.fromhex(sketch))) for name, description, sketch in nodes),
        tuple(np.fromfile(folder / "tokens", np.int32).tolist()),
        tuple(token for token in request.planned if token.has_logits),
        Path(read_fact(folder / "library")).name or None,
    )


def why_unusable(folder: Path) -> str:
    """Return why the probe left the program alone, or "" if it gave no reason."""
    return read_fact(folder / "unusable")


def ask_server(endpoint: Endpoint, request: Request, vocabulary: int) -> Computed:
    """A server gives only the last row of each chunk. Its prompt cache makes it decode just the chunk's tokens."""
    first, *words = endpoint.tokenize(request.text, add_special=True)
    settings = {"n_predict": 1, "n_probs": min(vocabulary, _MOST_PROBABILITIES), "cache_prompt": True, "temperature": 0}
    rows, scenarios = [], []
    for scenario, chunks in request.batches:
        places = [[place_in_text(each.sequence, position) for position in range(1, each.stop)] for each in chunks]
        prompts = [[first, *(words[(place - 1) % len(words)] for place in each)] for each in places]
        # The prompts of one request are queued together, and so share a batch.
        text = endpoint.text(COMPLETION, {"prompt": prompts, "ignore_eos": True, **settings}, logged=False)
        with shape_of(COMPLETION):
            answers = json.loads(text)
            by_index = {each["index"]: each for each in answers} if len(chunks) > 1 else {0: answers}
            for index in range(len(chunks)):
                listed = by_index[index]["completion_probabilities"][0]["top_logprobs"]
                values = np.maximum(np.array([each["logprob"] for each in listed], np.float32), _LOWEST)
                rows.append(row := np.full(vocabulary, values.min()))
                row[[each["id"] for each in listed]] = values
                scenarios.append(scenario)
    planned = request._replace(stride=_ONLY_THE_LAST).planned
    tokens = tuple(words[(each.place_in_text - 1) % len(words)] if each.position else first for each in planned)
    return Computed(np.array(rows), scenarios, tokens=tokens, rows=tuple(each for each in planned if each.has_logits))
