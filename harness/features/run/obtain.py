"""Find what a recipe names as a model: a GGUF, or weights in a folder, an archive or a repository."""

import os
import re
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from harness.errors import bad_model
from harness.models import archive, hub
from harness.models.derived import Made, hash_files
from harness.models.gguf_file import Model, open_model
from harness.models.safetensors_folder import Use, Weights, files_for, model_folder, names_in, signatures
from harness.recipe.paths import model_from
from harness.schema.model import LineageStep
from harness.schema.recipe import CANARY, ModelSettings
from harness.system.progress import Progress


class Obtained(NamedTuple):
    found: Model | Weights
    beside: Path | None = None
    """The folder around the weights, where a client script would be."""


@dataclass(frozen=True)
class Obtainer:
    progress: Progress
    held: ExitStack
    """Keeps `clean` away from the derived files."""

    def named(self, name: str, use: Use = "model") -> Obtained:
        return self.obtain(ModelSettings.model_construct(None, **model_from(name)), use)

    def obtain(self, settings: ModelSettings, use: Use = "model") -> Obtained:
        if settings.hf:
            made = self.held.enter_context(hub.downloaded(settings, self.progress, "model" if settings.file else use))
            if made.first.suffix.lower() == ".gguf":
                return Obtained(self.open(made, ()))
            return Obtained(_made_weights(settings.hf.rpartition("/")[2], made.folder, made.step.outputs, made.step))
        assert settings.path
        path = Path(settings.path)
        if settings.path != CANARY and path.is_dir():
            return Obtained(self._from_folder(path, use), path)
        if settings.path != CANARY and os.access(path, os.R_OK) and path.is_file() and archive.is_archive(path):
            return self._from_archive(path, use)
        if use == "original":
            raise bad_model(f"model.original, {path}, is neither a folder nor a tar archive", "Give the weights.")
        return Obtained(open_model(settings.path, self.progress))

    def open(self, made: Made, before: tuple[LineageStep, ...]) -> Model:
        return open_model(str(made.first), self.progress, (*before, made.step))

    def _from_folder(self, path: Path, use: Use) -> Weights:
        nested = [f"model/{name}" for name in names_in(path / "model")] if (path / "model").is_dir() else []
        folder = path / model_folder([*names_in(path), *nested], str(path))
        before = signatures(folder, files_for(use, names_in(folder), str(folder)))
        if lost := [name for name, signature in before.items() if signature is None]:
            raise bad_model(f"{folder / lost[0]} is a link to nothing", "Copy the model again, with `cp -rL`.")
        return Weights(_plain(path.resolve().name), folder, hash_files(folder, before, self.progress), before)

    def _from_archive(self, path: Path, use: Use) -> Obtained:
        made = self.held.enter_context(archive.unpacked(path, self.progress))
        inner = model_folder(made.step.outputs, str(path))
        hashes = {
            str(Path(name).relative_to(inner)): digest
            for name, digest in made.step.outputs.items()
            if Path(name).is_relative_to(inner)
        }
        used = {name: hashes[name] for name in files_for(use, hashes, str(path))}
        name = re.sub(r"\.t(ar|gz)\b.*", "", path.name)
        return Obtained(_made_weights(name, made.folder / inner, used, made.step), made.folder / inner.parent)


def _made_weights(name: str, folder: Path, hashes: dict[str, str], step: LineageStep) -> Weights:
    return Weights(_plain(name), folder, hashes, signatures(folder, hashes), (step,))


def _plain(name: str) -> str:
    """The converter names the model after its folder, and reads braces in a file name as placeholders."""
    return re.sub(r"[^\w.-]+", "-", name).strip(".-")[:100] or "model"
