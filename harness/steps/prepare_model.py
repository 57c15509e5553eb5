"""From what the user has (a GGUF, a folder, an archive, a repository) to the GGUF that is run."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from harness.builds.binaries import Binaries
from harness.builds.source import check_tree, ensure_source, tree_for
from harness.checks.tokenizer import Original
from harness.errors import bad_model
from harness.models import archive, convert, hub
from harness.models.derived import Made, hash_files
from harness.models.gguf_file import Model, hashed, open_model, open_unhashed
from harness.models.hashing import Hashing
from harness.models.original_tokenizer import read_original
from harness.models.safetensors_folder import (
    Weights,
    check_names,
    check_tensors,
    model_folder,
    names_in,
    signatures,
    used_files,
)
from harness.recipe.paths import model_from
from harness.schema.build import QUANTIZE, TOKENIZE
from harness.schema.model import LineageStep
from harness.schema.recipe import CANARY, ModelSettings, Pin, Recipe
from harness.subjects.base import Request, Subject
from harness.system import cache, environment
from harness.system.progress import Progress


@dataclass(frozen=True)
class PreparedModel:
    model: Model
    original: Original | None
    quantize: str | None
    """The type that it is still to be quantized to."""
    beside: Path | None
    """The folder around the weights, where a client script would be."""
    hashing: Hashing | None = None
    """While this goes on, the model's hashes are empty."""

    @property
    def programs(self) -> list[str]:
        return [name for name, needed in ((QUANTIZE, self.quantize), (TOKENIZE, self.original)) if needed]


@dataclass(frozen=True)
class ModelPreparer:
    recipe: Recipe
    logs: Path
    progress: Progress
    held: ExitStack
    """Keeps `clean` away from the derived files."""

    def prepare(self) -> PreparedModel:
        """Find, download or convert the model: all that needs no build."""
        settings, log = self.recipe.model, self.logs / "convert.log"
        found, beside = self._obtain(settings, tensors=True)
        weights = found if isinstance(found, Weights) else None
        if isinstance(found, Weights):
            check_tensors(found)
            pin = self.recipe.source
            made = self.held.enter_context(
                convert.converted(found, pin.commit, partial(self._tree, pin), log, self.progress)
            )
            found = self._open(made, found.lineage)
        if settings.original:
            named, beside = self._obtain(
                ModelSettings.model_construct(None, **model_from(settings.original)), tensors=False
            )
            assert isinstance(named, Weights)
            weights = named
        quantize = settings.quantize if convert.needs_quantizing(found, settings.quantize) else None
        return PreparedModel(found, read_original(weights, log, self.progress) if weights else None, quantize, beside)

    def begin(self, remember: bool) -> PreparedModel:
        """As `prepare`, but hash a plain GGUF in the background, unless the recipe names a hash to check first."""
        settings, path = self.recipe.model, Path(self.recipe.model.path or "")
        is_plain = path.suffix.lower() == ".gguf" and path.is_file() and not (settings.quantize or settings.original)
        if settings.sha256 or not is_plain:
            return self.prepare()
        model = open_unhashed(path)
        return PreparedModel(model, None, None, None, Hashing(model.paths, remember))

    def finish(self, prepared: PreparedModel, binaries: Binaries) -> PreparedModel:
        if prepared.hashing:
            try:
                model = hashed(prepared.model, prepared.hashing.wait(self.progress))
            except OSError:
                prepared.model.check_unchanged()
                raise
            return replace(prepared, model=model, hashing=None)
        if not prepared.quantize:
            return prepared
        program, model = binaries.program(QUANTIZE), prepared.model
        parts = re.compile(rf"(lib)?{QUANTIZE}(-impl)?(\.so|\.dylib)?|lib(llama|ggml-base)\.(so|dylib)")
        tool = LineageStep(
            step="quantize",
            tool=QUANTIZE,
            commit=binaries.source.commit if binaries.source else None,
            tool_files={name: digest for name, digest in binaries.build.files.items() if parts.fullmatch(name)},
        )
        env, log = environment.for_backend(self.recipe.backend, {}), self.logs / "quantize.log"
        made = self.held.enter_context(
            convert.quantized(model, prepared.quantize, program, tool, env, log, self.progress)
        )
        return replace(prepared, model=self._open(made, model.identity.lineage), quantize=None)

    def binaries(self, subject: Subject, programs: Sequence[str]) -> Binaries:
        request = Request(self.recipe, programs, self.logs, will_run=False)
        return self.held.enter_context(subject.open(request, self.progress)).binaries

    def quantize_if_needed(self, prepared: PreparedModel, subject: Subject) -> PreparedModel:
        """Quantize the model if that is still to do. Only then are binaries needed."""
        return self.finish(prepared, self.binaries(subject, [QUANTIZE])) if prepared.quantize else prepared

    def _open(self, made: Made, before: tuple[LineageStep, ...]) -> Model:
        return open_model(str(made.first), self.progress, (*before, made.step))

    def _obtain(self, settings: ModelSettings, tensors: bool) -> tuple[Model | Weights, Path | None]:
        if settings.hf:
            made = self.held.enter_context(hub.downloaded(settings, self.progress, tensors))
            if made.first.suffix.lower() == ".gguf":
                return self._open(made, ()), None
            return _made_weights(settings.hf.rpartition("/")[2], made.folder, made.step.outputs, made.step), None
        assert settings.path
        path = Path(settings.path)
        if settings.path != CANARY and path.is_dir():
            return self._from_folder(path, tensors), path
        if settings.path != CANARY and os.access(path, os.R_OK) and path.is_file() and archive.is_archive(path):
            return self._from_archive(path, tensors)
        if not tensors:
            raise bad_model(f"model.original, {path}, is neither a folder nor a tar archive", "Give the weights.")
        return open_model(settings.path, self.progress), None

    def _from_folder(self, path: Path, tensors: bool) -> Weights:
        nested = [f"model/{name}" for name in names_in(path / "model")] if (path / "model").is_dir() else []
        folder = path / model_folder([*names_in(path), *nested], str(path))
        names = names_in(folder)
        check_names(names, str(folder), tensors)
        before = signatures(folder, used_files(names, tensors))
        if lost := [name for name, signature in before.items() if signature is None]:
            raise bad_model(f"{folder / lost[0]} is a link to nothing", "Copy the model again, with `cp -rL`.")
        return Weights(_plain(path.resolve().name), folder, hash_files(folder, before, self.progress), before)

    def _from_archive(self, path: Path, tensors: bool) -> tuple[Weights, Path]:
        made = self.held.enter_context(archive.unpacked(path, self.progress))
        inner = model_folder(made.step.outputs, str(path))
        hashes = {
            str(Path(name).relative_to(inner)): digest
            for name, digest in made.step.outputs.items()
            if Path(name).is_relative_to(inner)
        }
        check_names(hashes, str(path), tensors)
        used = {name: hashes[name] for name in used_files(hashes, tensors)}
        name = re.sub(r"\.t(ar|gz)\b.*", "", path.name)
        return _made_weights(name, made.folder / inner, used, made.step), made.folder / inner.parent

    @contextmanager
    def _tree(self, pin: Pin) -> Iterator[Path]:
        with cache.using(tree_for(pin.commit)):
            tree = ensure_source(pin, self.progress, self.logs / "source.log")
            yield tree
            check_tree(tree, pin.commit)


def _made_weights(name: str, folder: Path, hashes: dict[str, str], step: LineageStep) -> Weights:
    return Weights(_plain(name), folder, hashes, signatures(folder, hashes), (step,))


def _plain(name: str) -> str:
    """The converter names the model after its folder, and reads braces in a file name as placeholders."""
    return re.sub(r"[^\w.-]+", "-", name).strip(".-")[:100] or "model"
