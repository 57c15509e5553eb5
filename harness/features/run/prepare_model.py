"""From what the user has (a GGUF, a folder, an archive, a repository) to the GGUF files that are run."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from harness.builds.binaries import Binaries
from harness.builds.source import check_tree, ensure_source, tree_for
from harness.errors import StageError, UsageError, bad_model
from harness.features.artifacts.base import Request, Subject
from harness.features.artifacts.choose import supply
from harness.features.run.obtain import Obtainer
from harness.models import quantize
from harness.models.convert import Converter, read_original
from harness.models.converter_faults import encoders_of, left_out
from harness.models.gguf_file import Extra, Model, hashed, open_model, open_unhashed
from harness.models.hashing import Hashing
from harness.models.safetensors_folder import Weights, check_tensors, has_tensors
from harness.programs.clean_environment import sandbox
from harness.recipe.inputs import by_key, in_arguments
from harness.schema.build import APP, IMATRIX, QUANTIZE, TOKENIZE
from harness.schema.model import LineageStep, Original, Role
from harness.schema.recipe import ExtraSettings, Recipe
from harness.system import cache, process
from harness.system.progress import Progress


@dataclass(frozen=True)
class PreparedModel:
    model: Model
    original: Original | None = None
    weights: Weights | None = None
    """What the model was made from, by the harness or by the recipe's word."""
    quantize: str | None = None
    """The type that it is still to be quantized to."""
    beside: Path | None = None
    """The folder around the weights, where a client script would be."""
    hashing: Hashing | None = None
    """While this goes on, the model's hashes are empty."""
    extras: tuple[Extra, ...] = ()
    imatrix: Path | None = None

    @property
    def programs(self) -> list[str]:
        has_text = self.imatrix and quantize.is_text(self.imatrix)
        return [
            name
            for name, needed in ((QUANTIZE, self.quantize), (IMATRIX, has_text), (TOKENIZE, self.original))
            if needed
        ]


@dataclass(frozen=True)
class ModelPreparer:
    recipe: Recipe
    logs: Path
    progress: Progress
    held: ExitStack
    """Keeps `clean` away from the derived files."""

    @cached_property
    def obtainer(self) -> Obtainer:
        return Obtainer(self.progress, self.held)

    @cached_property
    def converter(self) -> Converter:
        return Converter(self.recipe.source.commit, self._tree, self.logs / "convert.log", self.progress)

    def prepare(self) -> PreparedModel:
        """Find, download or convert the model: all that needs no build."""
        settings = self.recipe.model
        found, beside = self.obtainer.obtain(settings)
        model, converted = (self.convert(found), found) if isinstance(found, Weights) else (found, None)
        named, beside = self._original(settings.original) if settings.original else (None, beside)
        extras = tuple(self.extras(converted, converted or named))
        weights = named if named and has_tensors(named.files) else converted or named
        if weights and has_tensors(weights.files):
            model = self._with_left_out(model, weights, extras)
        tokenizer = named or converted
        return PreparedModel(
            model,
            read_original(tokenizer, self.converter.log, self.progress) if tokenizer else None,
            weights,
            self._quantization(model),
            beside,
            extras=extras,
            imatrix=Path(settings.imatrix) if settings.imatrix else None,
        )

    def begin(self, remember: bool) -> PreparedModel:
        """As `prepare`, but hash a plain GGUF in the background, unless the recipe names a hash to check first."""
        settings, path = self.recipe.model, Path(self.recipe.model.path or "")
        is_plain = path.suffix.lower() == ".gguf" and path.is_file()
        if settings.sha256 or settings.quantize or settings.original or settings.imatrix or not is_plain:
            return self.prepare()
        model = open_unhashed(path)
        return PreparedModel(model, hashing=Hashing(model.paths, remember), extras=tuple(self.extras(None, None)))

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
        model, imatrix, lineage = prepared.model, prepared.imatrix, prepared.model.identity.lineage
        if imatrix and quantize.is_text(imatrix):
            with self._tool("imatrix", binaries) as tool:
                computed = self.held.enter_context(tool.imatrix(model, imatrix))
            imatrix, lineage = computed.first, (*lineage, computed.step)
        with self._tool("quantize", binaries) as tool:
            made = self.held.enter_context(tool.quantized(model, prepared.quantize, imatrix))
        smaller = self.obtainer.open(made, lineage)
        identity = smaller.identity.model_copy(update={"left_out": model.identity.left_out})
        return replace(prepared, model=replace(smaller, identity=identity), quantize=None)

    def binaries(self, subject: Subject, programs: Sequence[str]) -> Binaries:
        request = Request(self.recipe, programs, self.logs, will_run=False)
        return self.held.enter_context(supply(subject, request, self.progress)).binaries

    def quantize_if_needed(self, prepared: PreparedModel, subject: Subject) -> PreparedModel:
        """Quantize the model if that is still to do. Only then are binaries needed."""
        return self.finish(prepared, self.binaries(subject, prepared.programs)) if prepared.quantize else prepared

    def convert(self, weights: Weights, as_projector: bool = False) -> Model:
        check_tensors(weights)
        convert = self.converter.projector if as_projector else self.converter.model
        return self.obtainer.open(self.held.enter_context(convert(weights)), weights.lineage)

    def _original(self, name: str) -> tuple[Weights, Path | None]:
        found, beside = self.obtainer.named(name, "original")
        if not isinstance(found, Weights):
            raise bad_model(f"model.original, {name}, is a GGUF", "Give the weights.")
        check_tensors(found)
        return found, beside

    def _quantization(self, model: Model) -> str | None:
        settings, bench = self.recipe.model, self.recipe.bench
        wanted = settings.quantize if quantize.needs_quantizing(model, settings.quantize) else None
        if settings.imatrix and not (wanted or (bench and bench.quants)):
            self.progress.notice("model.imatrix is not used, because nothing is quantized.")
        return wanted

    def extras(self, converted: Weights | None, base: Weights | None) -> Iterator[Extra]:
        settings, run = self.recipe.model, self.recipe.run
        flagged = in_arguments(run.args, run.env)
        for key, role, given in by_key(settings):
            model = self._extra(role, given, base)
            if given.sha256 not in (None, model.identity.sha256):
                summary = (
                    f"{model.identity.filename} has sha256 {model.identity.sha256}, and the recipe wants {given.sha256}"
                )
                raise bad_model(summary, f"Fetch the right file or, if this one is right, update model.{key}.sha256.")
            yield Extra(role, model, getattr(given, "scale", None))
        for each in (each for each in flagged if each.path.startswith("/")):
            with suppress(StageError):  # llama.cpp then says what is wrong with the file
                yield Extra(each.role, open_model(each.path, self.progress), each.scale, is_in_arguments=True)
        has_projector = settings.projector or any(each.role == "projector" for each in flagged)
        if converted and encoders_of(converted) and not has_projector:
            try:
                yield Extra("projector", self.convert(converted, as_projector=True))
            except StageError as error:
                error.hint += " To verify the text model alone, set model.projector to none."
                raise

    def _extra(self, role: Role, given: ExtraSettings, base: Weights | None) -> Model:
        found = self.obtainer.named(given.path, "adapter" if role == "adapter" else "model").found
        if isinstance(found, Model):
            return found
        if role == "control vector":
            raise bad_model(f"{given.path} is not a GGUF", "Give a file that llama-cvector-generator wrote.")
        if role != "adapter":
            return self.convert(found, as_projector=role == "projector")
        if not (base and base.config()):
            raise UsageError(
                f"converting {given.path} needs its base model's config", "Set model.original to the base."
            )
        check_tensors(found)
        return self.obtainer.open(self.held.enter_context(self.converter.adapter(found, base)), found.lineage)

    def _with_left_out(self, model: Model, weights: Weights, extras: Sequence[Extra]) -> Model:
        parts = tuple(left_out(weights, model, [each.model for each in extras if each.role == "projector"]))
        for part in parts:
            self.progress.notice(f"LEFT OUT of {model.identity.filename}: {part}.")
        return replace(model, identity=model.identity.model_copy(update={"left_out": parts}))

    @contextmanager
    def _tool(self, step: Literal["imatrix", "quantize"], binaries: Binaries) -> Iterator[quantize.Tool]:
        command = binaries.command(name := f"llama-{step}")
        parts = re.compile(rf"{APP}|(lib)?{name}(-impl)?(\.so|\.dylib)?|lib(llama|ggml-base)\.(so|dylib)")
        described = LineageStep(
            step=step,
            tool=name,
            commit=binaries.source.commit if binaries.source else None,
            tool_files={file: digest for file, digest in binaries.build.files.items() if parts.fullmatch(file)},
        )
        with sandbox(self.recipe.backend, {}, binaries.launcher, binaries.library_path) as box:

            def run(args: process.Argv, **options: Any) -> process.Finished:
                return box.run([*command, *args], in_cwd=True, **options)

            yield quantize.Tool(run, box.cwd, described, self.logs / f"{step}.log", self.progress)

    @contextmanager
    def _tree(self) -> Iterator[Path]:
        pin = self.recipe.source
        with cache.using(tree_for(pin.commit)):
            tree = ensure_source(pin, self.progress, self.logs / "source.log")
            yield tree
            check_tree(tree, pin.commit)
