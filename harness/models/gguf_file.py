"""Find a model's files, read and hash them, and check them against the recipe. They are never written."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from harness.errors import StageError, bad_model
from harness.models.derived import hash_shown
from harness.models.hashing import Hash
from harness.models.header import SAFETENSORS, Header, HeaderError, read_header
from harness.models.identity import identify
from harness.schema.model import ExtraModel, LineageStep, ModelIdentity, Role, Shard
from harness.schema.recipe import CANARY, CANARY_NAME, ModelSettings
from harness.system import cache, files
from harness.system.progress import SILENT, Progress

CANARY_SHA256 = "8f3299c1c70364efd44578ee07a5bde9557f54ebb70ad7ab5fb533219277bc54"

_SHARD_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)
_GIVE_A_MODEL = "Give a GGUF, a safetensors folder, a model.tar or hf:ORG/NAME. In a recipe, a path is relative to it."
_FETCH_AGAIN = "Download or copy the model again, as a GGUF."
_MOST_BLOCKS = 4096


@dataclass(frozen=True)
class Model:
    identity: ModelIdentity
    paths: tuple[Path, ...]
    headers: tuple[Header, ...]
    signatures: tuple[tuple[int, ...] | None, ...]

    @property
    def path(self) -> Path:
        return self.paths[0]

    @property
    def is_canary(self) -> bool:
        """Also true of a copy that is given by its path, or that has been quantized."""
        return self.headers[0].text("general.name") == CANARY_NAME

    @property
    def tensor_names(self) -> list[str]:
        return [tensor.name for header in self.headers for tensor in header.tensors]

    def is_unchanged(self) -> bool:
        return self.signatures == tuple(map(files.signature, self.paths))

    def check_unchanged(self) -> None:
        """Raise if the model's files have changed. Call this after work that opened or mapped them."""
        if not self.is_unchanged():
            raise bad_model("the model changed while it was in use", "Run again, and do not change it during the run.")

    def header_matches(self, pattern: re.Pattern[bytes]) -> bool:
        """Search all the text that llama.cpp could copy from the model into its log."""
        for path, header in zip(self.paths, self.headers, strict=True):
            with path.open("rb") as file:
                if pattern.search(file.read(header.bytes)):
                    return True
        return False


class Extra(NamedTuple):
    """A GGUF that is loaded beside the model."""

    role: Role
    model: Model
    scale: float | None = None
    is_in_arguments: bool = False
    """The recipe's own arguments name it, so the harness adds no flag for it."""

    @property
    def recorded(self) -> ExtraModel:
        real = str(self.model.path.resolve())
        return ExtraModel(role=self.role, identity=self.model.identity, real_path=real, scale=self.scale)

    @property
    def sees(self) -> bool:
        return self.model.headers[0].metadata.get("clip.has_vision_encoder") is True

    def check_fits(self, model: Model) -> None:
        """llama.cpp only logs a control vector that it cannot apply, and goes on without it."""
        if self.role != "control vector":
            return
        header, kind = model.headers[0], model.identity.architecture
        width, blocks = (header.number(f"{kind}.{key}") or 0 for key in ("embedding_length", "block_count"))
        shapes = {tensor.name: tuple(tensor.shape) for tensor in self.model.headers[0].tensors}
        is_for_a_block = any(f"direction.{number}" in shapes for number in range(1, min(blocks, _MOST_BLOCKS)))
        all_fit = all(name.startswith("direction.") and each == (width,) for name, each in shapes.items())
        if not (is_for_a_block and all_fit):
            summary = f"{self.model.path.name} is no control vector for a model of width {width} with {blocks} blocks"
            hint = "Make it with llama-cvector-generator and this model."
            raise StageError("model-compatibility", "model", summary, hint)


def open_model(name: str, progress: Progress = SILENT, lineage: Sequence[LineageStep] = ()) -> Model:
    """Identify the GGUF at a path, or the canary."""
    model = open_unhashed(_canary_path() if name == CANARY else Path(name))
    just_hashed = lineage[-1].outputs if lineage else {}
    hashes = [Hash(just_hashed.get(path.name) or hash_shown(path, progress)) for path in model.paths]
    return hashed(model, hashes, lineage)


def open_unhashed(first: Path) -> Model:
    """Read the model's headers. The hashes are empty until `hashed` fills them in."""
    before, header = files.signature(first), _header(first)
    paths = _shard_paths(first, header)
    signatures = (before, *map(files.signature, paths[1:]))
    headers = (header, *map(_header, paths[1:]))
    _check_shards(paths, headers)
    return Model(_identity(paths, headers, [Hash("")] * len(paths)), paths, headers, signatures)


def hashed(model: Model, hashes: Sequence[Hash], lineage: Sequence[LineageStep] = ()) -> Model:
    identity = _identity(model.paths, model.headers, hashes)
    return replace(model, identity=identity.model_copy(update={"lineage": tuple(lineage)}))


def _identity(paths: Sequence[Path], headers: Sequence[Header], hashes: Sequence[Hash]) -> ModelIdentity:
    shards = [
        Shard(filename=path.name, bytes=path.stat().st_size, sha256=each.sha256)
        for path, each in zip(paths, hashes, strict=True)
    ]
    update = {"path": str(paths[0].absolute()), "sha256_remembered": any(each.remembered for each in hashes)}
    return identify(shards, headers).model_copy(update=update)


def enforce(settings: ModelSettings, identity: ModelIdentity) -> None:
    first_shard = [shard.sha256 for shard in identity.shards[:1]]
    for key, wanted, found in (
        ("sha256", settings.sha256, [identity.sha256, *first_shard]),
        ("tokenizer_sha256", settings.tokenizer_sha256, [identity.tokenizer.sha256]),
        ("chat_template_sha256", settings.chat_template_sha256, [identity.chat_template_sha256]),
    ):
        if wanted and wanted not in found:
            hint = f"Fetch the right file or, if this one is right, update model.{key}."
            raise bad_model(f"{identity.filename} has {key} {found[0] or 'none'}, and the recipe wants {wanted}", hint)


def _canary_path() -> Path:
    path = cache.entry(f"canary/{CANARY_SHA256[:12]}", "canary.gguf")  # releases that share a cache may differ
    with cache.making(path, SILENT):
        if not path.is_file() or files.sha256(path) != CANARY_SHA256:
            from harness.models.canary import write_canary  # imports numpy

            write_canary(path)
    return path


def _header(path: Path) -> Header:
    try:
        if not path.is_file():
            what = "is not a file" if path.exists() else "does not exist"
            raise bad_model(f"{path} {what}", _GIVE_A_MODEL)
        return read_header(path)
    except HeaderError as error:
        hint = "Give the folder that holds it and its config.json, to have it converted."
        raise bad_model(f"{path} {error}", hint if str(error) == SAFETENSORS else _FETCH_AGAIN) from None
    except OSError as error:
        raise bad_model(f"{path} cannot be read: {error.strerror}", "Check the path and its permissions.") from None


def _shard_paths(first: Path, header: Header) -> tuple[Path, ...]:
    count = header.number("split.count") or 1
    if count <= 1:
        return (first,)
    name = _SHARD_NAME.fullmatch(first.name)
    if not name or int(name[3]) != count:
        hint = f"llama.cpp finds shards by name: restore NAME-00001-of-{count:05}.gguf and the rest."
        raise bad_model(f"{first} is one of {count} shards, but is not named like one", hint)
    paths = tuple(first.with_name(f"{name[1]}-{number:05}-of-{count:05}.gguf") for number in range(1, count + 1))
    if first != paths[0]:
        raise bad_model(f"{first} is not the first shard", f"Give {paths[0].name} instead.")
    if missing := [path.name for path in paths if not path.exists()]:
        hint = f"Put every shard in {first.parent}."
        raise bad_model(f"{len(missing)} of {count} shards missing: {', '.join(missing[:5])}", hint)
    return paths


def _check_shards(paths: Sequence[Path], headers: Sequence[Header]) -> None:
    if len(paths) == 1:
        return
    for index, (path, header) in enumerate(zip(paths, headers, strict=True)):
        if (header.number("split.no"), header.number("split.count")) != (index, len(paths)):
            raise bad_model(f"{path} is not shard {index + 1} of {len(paths)}, whatever its name says", _FETCH_AGAIN)
    wanted, found = headers[0].number("split.tensors.count"), sum(len(header.tensors) for header in headers)
    if wanted not in (None, found):
        raise bad_model(f"the shards of {paths[0]} hold {found} tensors, not {wanted}", _FETCH_AGAIN)
