"""Checkpoints that llama.cpp's converter gets wrong. It is given a copy with some tensors dropped or renamed."""

import json
import os
import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.models.safetensors_folder import Weights, read_safetensors

_MASK = re.compile(r"(.*\.)?h\.\d+\.attn\.(masked_)?bias")
_POOLER = re.compile(r"(?:bert\.)?pooler\.dense\.(weight|bias)")
_PIECE = 1 << 24


def is_mask(name: str) -> bool:
    """Old GPT-2 checkpoints store their attention masks as tensors."""
    return bool(_MASK.fullmatch(name))


def repairs_for(weights: Weights) -> dict[str, str | None]:
    """Return the new name of each tensor that needs one. None drops it."""
    names = weights.shapes()
    repairs: dict[str, str | None] = dict.fromkeys(filter(is_mask, names))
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
            new.writelines(
                os.pread(old.fileno(), min(_PIECE, last - at), start + at) for at in range(first, last, _PIECE)
            )
