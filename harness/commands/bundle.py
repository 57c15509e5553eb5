"""The `bundle` command: the harness, its wheels, and the recipes with their source, in one file."""

import re
import tempfile
import zipfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from harness.builds.git import git
from harness.builds.source import ensure_source, tree_for
from harness.bundles import launcher
from harness.bundles.wheels import Target, wheels_for
from harness.errors import UsageError
from harness.features.artifacts.choose import subject_for
from harness.features.run.prepare_model import ModelPreparer
from harness.models.derived import hash_shown
from harness.models.gguf_file import enforce
from harness.recipe.inputs import by_key, input_files, is_file
from harness.records.settings import secrets_of
from harness.schema.printed import Bundle, Manifest
from harness.schema.recipe import CANARY, Pin, Recipe
from harness.system import cache, files, installation
from harness.system.progress import Progress

_COMPRESSED = (".whl", ".bundle", ".gguf")
_KEPT_OF_A_MODEL = {"tokenizer_sha256", "chat_template_sha256", "workload"}
_LISTED_ROLES = {"adapter": "adapters", "control vector": "control_vectors"}
_SMALL_FILES = (("server", "held_out", "path"), ("server", "template"), ("bench", "text"))


def write_bundle(
    recipes: list[Recipe], output: Path, target: Target, have: Mapping[str, str], with_models: bool, progress: Progress
) -> Bundle:
    names = [re.sub(r"[^\w.-]+", "-", recipe.name) for recipe in recipes]
    if len({name.lower() for name in names}) < len(names):
        raise UsageError("two of the recipes have the same name", "Give each once, or give them different names.")
    output.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        scratch = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="llama-harness-")))
        parts = _Parts(scratch, held, progress)
        for name, recipe in zip(names, recipes, strict=True):
            parts.add_recipe(name, recipe, with_models)
        with progress.step(f"Downloading wheels for {target.platform}, Python {target.python}"):
            parts.paths |= {f"wheels/{each.name}": each for each in wheels_for(target, have, scratch / "wheels")}
        parts.paths |= {f"harness/{name}": path for name, path in installation.source_files().items()}
        hashes = {name: hash_shown(path, progress) for name, path in sorted(parts.paths.items())}
        manifest = Manifest(platform=target.platform, python=target.python, recipes=tuple(names), files=hashes)
        with progress.step(f"Writing {output.name}"):
            _write(output, parts.paths, manifest)
    return Bundle(**dict(manifest), path=str(output), bytes=output.stat().st_size, sha256=hash_shown(output, progress))


@dataclass
class _Parts:
    scratch: Path
    held: ExitStack
    progress: Progress
    paths: dict[str, Path] = field(default_factory=dict)
    """By their names in the bundle."""

    def add_recipe(self, name: str, recipe: Recipe, with_model: bool) -> None:
        data = recipe.model_dump(mode="json", exclude_defaults=True)
        data["source"] = {"commit": recipe.source.commit, "from": [f"../sources/{recipe.source.commit}.bundle"]}
        for number, patch in enumerate(map(Path, recipe.source.patches)):
            self.paths[place := f"files/{name}/patches/{number}/{patch.name}"] = patch
            data["source"].setdefault("patches", []).append(f"../{place}")
        if recipe.artifact:
            self.progress.notice(f"{name}: the artefact is left out. Name it on the target, as with --bin-dir.")
        if secrets_of(recipe).hide_in(data) != data:
            hint = "Take it out of the recipe, and give it on the other machine with --set or in the environment."
            raise UsageError(f"the recipe {name} holds a secret, which would be written into the bundle", hint)
        self._add_source(recipe.source)
        if with_model and (recipe.model.path != CANARY or any(by_key(recipe.model))):
            data["model"] = self._add_model(name, recipe)
        elif recipe.model.path != CANARY:
            self.progress.notice(f"{name}: the model is left out. Add --with-models, or give --model on the target.")
        carried = [*self._add_small_files(name, data), *map(Path, recipe.source.patches)]
        for each in input_files(recipe):
            is_model = with_model and each.key.startswith("model.")
            if is_file(each.paths[0]) and each.paths[0] not in carried and not is_model:
                self.progress.notice(f"{name}: {each.paths[0]} is left out. The target needs it at the same path.")
        self.paths[f"recipes/{name}.yaml"] = path = self.scratch / f"{name}.yaml"
        path.write_text(yaml.safe_dump(data, sort_keys=False))

    def _add_source(self, pin: Pin) -> None:
        if (name := f"sources/{pin.commit}.bundle") not in self.paths:
            with cache.using(tree_for(pin.commit)):
                tree, self.paths[name] = ensure_source(pin, self.progress), self.scratch / pin.commit
                _pack_commit(tree, pin.commit, self.paths[name])

    def _add_model(self, name: str, recipe: Recipe) -> dict[str, Any]:
        """Convert and quantize here, so that the target needs no converter."""
        preparer = ModelPreparer(recipe, self.scratch, self.progress, self.held)
        prepared = preparer.quantize_if_needed(preparer.prepare(), subject_for(recipe))
        enforce(recipe.model, (model := prepared.model).identity)
        if prepared.original:
            self.progress.notice(f"{name}: the target gets the GGUF alone, and will not compare it with its original.")
        self.paths |= {f"models/{name}/{path.name}": path for path in model.paths}
        kept = recipe.model.model_dump(mode="json", include=_KEPT_OF_A_MODEL, exclude_defaults=True)
        for number, extra in enumerate(each for each in prepared.extras if not each.is_in_arguments):
            folder = f"models/{name}/{number}"
            self.paths |= {f"{folder}/{path.name}": path for path in extra.model.paths}
            entry = {"path": f"../{folder}/{extra.model.path.name}", "sha256": extra.model.identity.sha256}
            if key := _LISTED_ROLES.get(extra.role):
                kept.setdefault(key, []).append({**entry, "scale": extra.scale})
            else:
                kept[extra.role] = entry
        return {"path": f"../models/{name}/{model.path.name}", "sha256": model.identity.sha256, **kept}

    def _add_small_files(self, name: str, data: dict[str, Any]) -> list[Path]:
        carried = []
        for *parents, key in _SMALL_FILES:
            section = data
            for parent in parents:
                section = section.get(parent) or {}
            if is_file(path := Path(section.get(key) or "")):
                self.paths[place := f"files/{name}/{key}/{path.name}"] = path
                section[key] = f"../{place}"
                carried.append(path)
        return carried


def _pack_commit(tree: Path, commit: str, target: Path) -> None:
    """Write a git bundle of one commit. The cached tree may have more history, which a shallow clone leaves out."""
    clone = target.with_suffix(".git")
    git("init", "--quiet", "--bare", "--template=", clone, cwd=target.parent)
    (clone / "objects/info/alternates").write_text(f"{tree / '.git/objects'}\n")
    (clone / "shallow").write_text(f"{commit}\n")
    git("update-ref", "refs/heads/pinned", commit, cwd=clone)
    git("bundle", "create", "--quiet", target, "pinned", cwd=clone)


def _write(output: Path, paths: Mapping[str, Path], manifest: Manifest) -> None:
    with files.replacing(output) as scratch, zipfile.ZipFile(scratch, "w", strict_timestamps=False) as archive:
        for name, path in sorted(paths.items()):
            archive.write(path, name, zipfile.ZIP_STORED if name.endswith(_COMPRESSED) else zipfile.ZIP_DEFLATED)
        archive.writestr(launcher.MANIFEST, manifest.model_dump_json(indent=1), zipfile.ZIP_DEFLATED)
        archive.write(launcher.__file__, "__main__.py")
