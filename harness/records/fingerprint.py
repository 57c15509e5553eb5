"""Compute the fingerprint of a run, and compare a record's input files with those on this host."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePath

from harness.models.hashing import Hashing
from harness.models.safetensors_folder import names_in, used_files
from harness.recipe.inputs import InputFile, input_files, is_file
from harness.records.settings import Settings, derive_key
from harness.schema.model import ModelIdentity
from harness.schema.recipe import CANARY, Recipe
from harness.schema.record import Fingerprint, Record
from harness.system import files
from harness.system.progress import SILENT

HashOf = Callable[[Path], str | None]
"""Returns the hash of a file on this host, or `None` if it cannot be read."""

_LARGE_BYTES = 64 << 20
_OF_A_BUILD = ("build.", "source.")
_ABSENT_MODEL = "model.path[0]"


def fingerprint_of(recipe: Recipe) -> Fingerprint:
    """Return the fingerprint of the recipe as it was given, before secrets are hidden and before any work starts."""
    digests = {each.key: _digest(each, recipe, remembered_hash) for each in input_files(recipe)}
    if recipe.model.path not in (None, CANARY) and not os.path.lexists(recipe.model.path or ""):
        digests[_ABSENT_MODEL] = None
    return Fingerprint(files=digests, secrets=Settings.of_recipe(recipe).secret_digests())


def lacked_model(record: Record) -> bool:
    """Whether nothing existed at the model's path when the run started."""
    return bool(record.fingerprint and _ABSENT_MODEL in record.fingerprint.files)


def with_build_of(fingerprint: Fingerprint, build: Fingerprint | None) -> Fingerprint:
    """Return `fingerprint` with the build inputs of a pack's record, since those made the binaries that run."""

    def merge(ours: Mapping[str, str | None], theirs: Mapping[str, str | None]) -> dict[str, str | None]:
        kept = {key: value for key, value in ours.items() if not key.startswith(_OF_A_BUILD)}
        return kept | {key: value for key, value in theirs.items() if key.startswith(_OF_A_BUILD)}

    build = build or Fingerprint()
    parts = {"files": merge(fingerprint.files, build.files), "secrets": merge(fingerprint.secrets, build.secrets)}
    return Fingerprint.model_validate(parts)


def hash_file(path: Path) -> str | None:
    """Return a file's SHA-256, or `None` if it cannot be read."""
    with suppress(OSError):
        return files.sha256(path) if is_file(path) else None
    return None


def remembered_hash(path: Path) -> str | None:
    """As `hash_file`, but a large file, such as a draft model, is not read again while it is unchanged."""
    with suppress(OSError):
        if is_file(path) and path.stat().st_size > _LARGE_BYTES:
            return Hashing([path], remember=True).wait(SILENT)[0].sha256
    return hash_file(path)


def _digest(file: InputFile, recipe: Recipe, hash_of: HashOf) -> str | None:
    if (digest := hash_of(file.paths[0])) is None:
        return None
    if len(file.paths) > 1:
        digest = hashlib.sha256("".join(f"{hash_of(path)}\n" for path in file.paths).encode()).hexdigest()
    return derive_key(digest, recipe.source.commit) if file.is_secret else digest


class LocalInputs:
    """The input files of one recipe as they are on this host."""

    def __init__(self, recipe: Recipe, hash_of: HashOf) -> None:
        self._recipe, self._hash_of, self._files = recipe, hash_of, input_files(recipe)

    def changed_files(self, record: Record) -> Iterator[str]:
        """Yield a sentence for each file that differs from the record's. A file that this host lacks is skipped."""
        recorded = record.fingerprint.files if record.fingerprint else {}
        for each in self._files:
            if each.key in recorded and _digest(each, self._recipe, self._hash_of) not in (None, recorded[each.key]):
                yield f"it ran with another {_name_of(each)} than the one here ({each.key.partition('[')[0]})"
        for path, digest in _hashes_from_steps(record, self._recipe):
            if path.is_absolute() and self._hash_of(path) not in (None, digest):
                yield f"it ran with another {path.name} than the one here"

    def absent_files(self, record: Record) -> list[str]:
        """Return the settings that name a file which the run read, and which is not on this host."""
        here = {each.key for each in self._files if is_file(each.paths[0])}
        read = (record.fingerprint or Fingerprint()).files
        return [key.partition("[")[0] for key, digest in read.items() if digest and key not in here]

    def has_model(self) -> bool:
        return os.path.exists(self._recipe.model.path or "")  # noqa: PTH110

    def model_difference(self, model: ModelIdentity | None) -> str | None:
        """Say how the model on this host differs from `model`. `None` if it does not, or if it is not a local file."""
        if self._recipe.model.path in (None, CANARY):
            return None
        path = Path(self._recipe.model.path or "")
        if model is None:
            return f"it has no hash of {path.name}"
        shards = {each.filename: each.sha256 for each in model.shards} or {model.filename: model.sha256}
        used = model.lineage[0].inputs if model.lineage else shards
        if model.lineage and model.lineage[0].step in ("imatrix", "quantize"):
            imatrix = PurePath(self._recipe.model.imatrix or "").name
            used = {name: digest for name, digest in used.items() if name != imatrix}
        here = self._model_hashes(path, used)
        if not any(here.values()):
            return f"{path.name} is not on this host, and the recipe has no model.sha256 to compare with"
        return None if here == used else f"it ran another {path.name} than the one here"

    def _model_hashes(self, path: Path, used: Mapping[str, str]) -> dict[str, str | None]:
        """Return the hashes of the model's files here, under the names that the record has for them."""
        if not os.path.isdir(path):  # noqa: PTH112
            # With model.sha256 the record's files may have other names. Shards keep their numbered endings.
            ending = len("-00001-of-00002.gguf")
            names = {name: path.name[:-ending] + name[-ending:] if len(used) > 1 else path.name for name in used}
            return {name: self._hash_of(path.parent / here) for name, here in names.items()}
        with suppress(OSError):
            folder = path if any(path.glob("*.safetensors")) else path / "model"
            return {name: self._hash_of(folder / name) for name in used_files(names_in(folder))}
        return {}


def _name_of(file: InputFile) -> str:
    return "file" if file.is_secret else file.paths[0].name + ", or a file read with it," * (len(file.paths) > 1)


def _hashes_from_steps(record: Record, recipe: Recipe) -> Iterator[tuple[Path, str | None]]:
    """Yield the hashes that were taken as each file was used. A record without a fingerprint has only these."""
    server, settings = record.server, recipe.server
    for name, digest in ((record.run.inputs if record.run else {}) | (server.adapters if server else {})).items():
        yield Path(name), digest
    if server and server.client and settings:
        scripts = {PurePath(name).name: digest for name, digest in server.client.files.items()}
        yield from ((path, scripts[path.name]) for path in map(Path, settings.client) if path.name in scripts)
    if server and server.held_out and settings and settings.held_out:
        yield Path(settings.held_out.path), server.held_out.sha256
