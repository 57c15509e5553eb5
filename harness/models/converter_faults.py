"""What llama.cpp's converter gets wrong, or drops without a word.

A checkpoint that it gets wrong is given to it as a copy, with some tensors dropped or renamed.
"""

import json
import math
import os
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.models.gguf_file import Model
from harness.models.safetensors_folder import Weights, read_safetensors

_MASK = re.compile(r"(.*\.)?h\.\d+\.attn\.(masked_)?bias")
_POOLER = re.compile(r"(?:bert\.)?pooler\.dense\.(weight|bias)")
_PIECE = 1 << 24
_ENCODERS = {
    "vision": re.compile(r"vision|visual|vit\.|vpm\.|siglip"),
    "audio": re.compile(r"audio|sound_|speech_|conformer"),
}
_OUTPUT_LAYER = re.compile(r"lm_head|cls\.predictions|(?:en|de)coder\.embed_tokens|position_ids|pooler\.")
_NOTABLE_SHARE = 0.02


def _is_mask(name: str) -> bool:
    """Old GPT-2 checkpoints store their attention masks as tensors."""
    return bool(_MASK.fullmatch(name))


def repairs_for(weights: Weights) -> dict[str, str | None]:
    """Return the new name of each tensor that needs one. None drops it."""
    names = weights.shapes()
    repairs: dict[str, str | None] = dict.fromkeys(filter(_is_mask, names))
    if weights.config().get("architectures") == ["BertForSequenceClassification"]:
        repairs |= {name: f"classifier.dense.{found[1]}" for name in names if (found := _POOLER.fullmatch(name))}
    return repairs


def describe(repairs: Mapping[str, str | None]) -> str:
    if any(repairs.values()):
        return (
            "drops this reranker's pooler, which ruins its scores. It gets a copy with pooler.dense as classifier.dense"
        )
    return "fails on this model's attention masks (attn.bias), which are no weights. It gets a copy without them"


def repair(folder: Path, repairs: Mapping[str, str | None]) -> None:
    """In a folder of links, replace each file that needs it by a repaired copy."""

    def repaired(by_name: Mapping[str, Any]) -> dict[str, Any]:
        return {new: value for name, value in by_name.items() if (new := repairs.get(name, name))}

    for link in folder.glob("*.safetensors"):
        entries, start = read_safetensors(link)
        if entries.keys() & repairs.keys():
            source = link.resolve()
            link.unlink()
            _copy(repaired(entries), source, start, link)
    for link in folder.glob("model.safetensors.index.json") if repairs else ():
        index = json.loads(link.read_bytes())
        link.unlink()
        link.write_text(json.dumps(index | {"weight_map": repaired(index["weight_map"])}))


def _copy(entries: dict[str, dict[str, list[int]]], source: Path, start: int, target: Path) -> None:
    moved, end = {}, 0
    for name, entry in entries.items():
        first, last = entry["data_offsets"]
        moved[name] = entry | {"data_offsets": [end, end := end + last - first]}
    header = json.dumps(moved).encode()
    header += b" " * (-len(header) % 8)
    with source.open("rb") as old, target.open("wb") as new:
        new.write(struct.pack("<Q", len(header)) + header)
        for first, last in (entry["data_offsets"] for entry in entries.values()):
            for at in range(first, last, _PIECE):
                new.write(os.pread(old.fileno(), min(_PIECE, last - at), start + at))


def encoders_of(weights: Weights) -> list[str]:
    """Return `vision` and `audio`, if the model has such a part."""
    names = weights.shapes()
    return [kind for kind, pattern in _ENCODERS.items() if any(map(pattern.search, names))]


def left_out(weights: Weights, model: Model, projectors: Sequence[Model]) -> Iterator[str]:
    """Yield the parts of an original model that its GGUF files do not hold."""
    shapes, names = weights.shapes(), set(model.tensor_names)
    for kind in encoders_of(weights):
        if not any(each.headers[0].metadata.get(f"clip.has_{kind}_encoder") for each in projectors):
            yield f"the {kind} encoder, which needs a projector (model.projector)"
    if "cls.output.weight" in names and "cls.weight" not in names and any("pooler.dense" in name for name in shapes):
        yield "the classifier's pooler, which llama.cpp's converter drops. `llama-harness model` keeps it"
    if any("_Dense/" in name for name in weights.files) and "dense_2.weight" not in names:
        yield "the dense layers of sentence-transformers, which llama.cpp has only for EmbeddingGemma"
    # An output layer may be a copy of the embeddings, and a classifier or an encoder has no use for one.
    patterns = (*_ENCODERS.values(), _OUTPUT_LAYER)
    counted = (name for name in shapes if not (_is_mask(name) or any(p.search(name) for p in patterns)))
    own = sum(math.prod(shapes[name]) for name in counted)
    kept = sum(math.prod(tensor.shape) for header in model.headers for tensor in header.tensors)
    if own and (share := 1 - kept / own) > _NOTABLE_SHARE + bool(encoders_of(weights)) / 10:  # their connectors
        yield f"{share:.0%} of the parameters, such as layers for multi-token prediction"
