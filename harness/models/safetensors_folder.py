"""A folder of safetensors with its config and tokenizer, as transformers saves one."""

import json
import re
import struct
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from harness.errors import bad_model
from harness.schema.model import LineageStep
from harness.system import files

# No code and no pickles: the converter trusts a tokenizer's own Python files, and would run them.
_SMALL = re.compile(
    r"[^./][^/]*\.(json|txt|model|jinja|tiktoken)|README\.md|additional_chat_templates/[^./][^/]*\.jinja"
    r"|\d+_\w+/[^./][^/]*\.json"  # the modules of sentence-transformers, such as 1_Pooling
)
_MODULE_TENSORS = re.compile(r"\d+_\w+/model\.safetensors")
# The converter reads the files that the index names or, without one, all that start with `model`.
_INDEX = "model.safetensors.index.json"
_TENSORS = re.compile(r"(?!adapter_|consolidated)[^./][^/]*\.safetensors")
_SHARD = re.compile(r".*-\d+-of-\d+\.safetensors")
_ADAPTER = ("adapter_model.safetensors", "adapter_model.bin")
_OF_AN_ADAPTER = ("adapter_config.json", "adapter_model.safetensors")
_TOKENIZER = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tekken.json")
_MAX_JSON_BYTES = 100 << 20
_AGAIN = "Download or copy the model again."

Use = Literal["model", "original", "adapter"]


@dataclass(frozen=True)
class Weights:
    name: str
    folder: Path
    files: Mapping[str, str]
    """The SHA-256 of each file that is used, by name."""
    signatures: Mapping[str, tuple[int, ...] | None]
    """Each file's `files.signature`, taken before it was hashed."""
    lineage: tuple[LineageStep, ...] = ()

    def is_unchanged(self) -> bool:
        return self.signatures == signatures(self.folder, self.files)

    @property
    def small_files(self) -> dict[str, str]:
        return {name: digest for name, digest in self.files.items() if not name.endswith(".safetensors")}

    def config(self, name: str = "config.json") -> dict[str, Any]:
        return _json(self.folder / name, (self.folder / name).read_bytes()) if name in self.files else {}

    def shapes(self) -> dict[str, list[int]]:
        """Return the shape of each tensor. Call `check_tensors` first."""
        headers = (read_safetensors(self.folder / name)[0] for name in _tensor_files(self.files))
        return {name: entry.get("shape", []) for header in headers for name, entry in header.items()}


def signatures(folder: Path, names: Iterable[str]) -> dict[str, tuple[int, ...] | None]:
    return {name: files.signature(folder / name) for name in names}


def names_in(folder: Path) -> list[str]:
    paths = (*folder.iterdir(), *folder.glob("additional_chat_templates/*"), *folder.glob("[0-9]*_*/*"))
    # A broken link is listed too, so that a missing template is reported.
    return [str(path.relative_to(folder)) for path in paths if path.is_file() or not path.exists()]


def used_files(names: Collection[str], tensors: bool = True) -> list[str]:
    large = (*_tensor_files(names), *filter(_MODULE_TENSORS.fullmatch, names)) if tensors else ()
    return sorted([*filter(_SMALL.fullmatch, names), *large])


def has_tensors(names: Collection[str]) -> bool:
    return bool(_tensor_files(names))


def _tensor_files(names: Collection[str]) -> list[str]:
    prefix = "" if _INDEX in names else "model"
    return sorted(name for name in names if _TENSORS.fullmatch(name) and name.startswith(prefix))


def model_folder(names: Iterable[str], where: str) -> Path:
    """Return the topmost folder with weights or, among several, model/. Raise if that is ambiguous."""
    paths = [path for path in map(Path, names) if not path.name.startswith(".")]
    folders = {path.parent for path in paths if path.suffix == ".safetensors" or path.name in _ADAPTER} or {
        path.parent for path in paths if path.suffix == ".gguf" or path.name in _TOKENIZER
    }
    depth = min((len(folder.parts) for folder in folders), default=0)
    topmost = sorted(folder for folder in folders if len(folder.parts) == depth) or [Path()]
    chosen = [folder for folder in topmost if folder.name == "model"] or topmost
    if len(chosen) > 1:
        listed = ", ".join(map(str, chosen[:5]))
        raise bad_model(f"{where} holds several models: {listed}", "Give one of those folders, or pack it alone.")
    return chosen[0]


def files_for(use: Use, names: Collection[str], where: str) -> list[str]:
    """Return the files that are used, once their names are known to make a whole. An original may lack its tensors."""
    if use == "adapter":
        if lacking := [name for name in _OF_AN_ADAPTER if name not in names]:
            raise bad_model(f"{where} has no {lacking[0]}", "Give a GGUF adapter, or a folder as PEFT saves it.")
        return list(_OF_AN_ADAPTER)
    tensors = use == "model" or has_tensors(names)
    _check_names(names, where, tensors)
    return used_files(names, tensors)


def _check_names(names: Collection[str], where: str, tensors: bool) -> None:
    """Check from the file names that this can be a model, before anything is downloaded or hashed."""
    if tensors:
        _check_not_an_adapter(names, where)
        _check_tensor_names(names, where)
        if "config.json" not in names:
            raise bad_model(f"{where} has no config.json", "Save the whole model with save_pretrained.")
    if not any(name in names for name in _TOKENIZER):
        hint = "Save it beside the weights: tokenizer.save_pretrained(folder)."
        raise bad_model(f"{where} has no tokenizer", hint if tensors else "Set model.original to weights, or to null.")


def _check_not_an_adapter(names: Collection[str], where: str) -> None:
    adapter = next((name for name in _ADAPTER if name in names), None)
    hint = (
        "Give the base model, and name this folder in model.adapters. Or merge the two (PEFT's merge_and_unload), "
        "and give the merged model in a folder of its own."
    )
    if (adapter or "adapter_config.json" in names) and not _tensor_files(names):
        raise bad_model(f"{where} is a LoRA adapter without its base model", hint)
    if adapter:
        # The converter would ignore the adapter, and the base model would be shipped as the fine-tuned one.
        raise bad_model(f"{where} has a LoRA adapter, {adapter}, beside weights that may not include it", hint)


def _check_tensor_names(names: Collection[str], where: str) -> None:
    found = _tensor_files(names)
    if len(found) > 1 and _INDEX not in names and not all(map(_SHARD.fullmatch, found)):
        hint = "The converter would mix their tensors. Move away all but one."
        raise bad_model(f"{where} has several sets of weights: {', '.join(found[:5])}", hint)
    if found:
        return
    if other := next((name for name in sorted(names) if name.endswith(".safetensors")), None):
        hint = (
            "The converter reads model.safetensors, or its shards, beside config.json, as save_pretrained writes them."
        )
        raise bad_model(f"{where} has {other}, but no model.safetensors", hint)
    if ggufs := sorted(name for name in names if name.lower().endswith(".gguf")):
        raise bad_model(f"{where} holds GGUF files and no safetensors", f"Give one of them, such as {ggufs[0]}.")
    hint = "Save the model with save_pretrained(safe_serialization=True). Pickled .bin files are never loaded."
    raise bad_model(f"{where} has no safetensors file", hint)


def check_tensors(weights: Weights) -> None:
    if _INDEX in weights.files:
        _check_index(weights)
    weights.config()
    for name in weights.files.keys() - weights.small_files.keys():
        read_safetensors(weights.folder / name)


def _check_index(weights: Weights) -> None:
    index = weights.folder / _INDEX
    weight_map = _json(index, index.read_bytes()).get("weight_map")
    if not (isinstance(weight_map, dict) and weight_map):
        raise bad_model(f"{index} is damaged: it lists no tensors", _AGAIN)
    shards = set(map(str, weight_map.values()))
    if "model.safetensors" in weights.files.keys() - shards:
        hint = "transformers would load the one and the converter the other. Move away the older."
        raise bad_model(f"{weights.folder} has model.safetensors, and an index of other files", hint)
    if missing := sorted(shards - weights.files.keys()):
        raise bad_model(f"{weights.folder} lacks {', '.join(missing[:5])}", _AGAIN)


def read_safetensors(path: Path) -> tuple[dict[str, Any], int]:
    """Return the entry of each tensor, and the position at which their data starts."""
    with path.open("rb") as file:
        start = file.read(8)
        if start == b"version ":
            raise bad_model(f"{path} is a Git LFS pointer, not the weights", "Fetch them with `git lfs pull`.")
        (length,) = struct.unpack("<Q", start.ljust(8, b"\xff"))
        header = _json(path, file.read(min(length, _MAX_JSON_BYTES)))
    try:
        header.pop("__metadata__", None)
        end = 8 + length + max(entry["data_offsets"][1] for entry in header.values())
    except (LookupError, TypeError, ValueError):
        raise bad_model(f"{path} is damaged: it lists no tensors", _AGAIN) from None
    if (size := path.stat().st_size) < end:
        raise bad_model(f"{path} is truncated: it has {size:,} bytes, and its tensors need {end:,}", _AGAIN)
    return header, 8 + length


def _json(path: Path, data: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(data))
    except (ValueError, TypeError, RecursionError):
        raise bad_model(f"{path} is damaged: its JSON cannot be read", _AGAIN) from None
