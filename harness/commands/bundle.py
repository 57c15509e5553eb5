"""The `bundle` command: the harness, its wheels, and the recipes with their source, in one file."""

import hashlib
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any, Literal

import yaml

from harness.builds.git import git
from harness.builds.source import ensure_source, tree_for
from harness.bundles import launcher
from harness.bundles.wheels import Target, wheels_for
from harness.errors import UsageError
from harness.features.artifacts.choose import subject_for
from harness.features.artifacts.pack import is_pack
from harness.features.run.prepare_model import ModelPreparer
from harness.llama_flags import ROUTER
from harness.models.derived import hash_shown
from harness.models.gguf_file import enforce
from harness.parsers.device_names import is_llama_library
from harness.recipe.inputs import InputFile, by_key, input_files, is_compiled, is_file, with_shards
from harness.records.settings import secrets_of
from harness.schema.printed import Bundle, Manifest
from harness.schema.recipe import CANARY, Pin, Recipe, Sdist
from harness.system import cache, files, installation
from harness.system.progress import Progress

_COMPRESSED = (".whl", ".bundle", ".gguf")
_KEPT_OF_A_MODEL = {"tokenizer_sha256", "chat_template_sha256", "workload"}
_LISTED_ROLES = {"adapter": "adapters", "control vector": "control_vectors"}
_SMALL_FILES = (
    *("source.patches", "compare.against.patches", "bench.text", "server.template", "server.held_out.path"),
)
_LARGE_FILES = (
    *("model.path", "model.original", "model.imatrix", "model.projector", "model.draft", "model.adapters"),
    *("model.control_vectors", "artifact.bin_dir", "artifact.wheel"),
)

_COMMANDS = ("server.held_out.command", "server.client", "server.command")
_ADD = "Add --with-models, or have it on the target."

Models = Literal["converted", "as it is"] | None


def bundle_recipes(
    recipes: list[Recipe], output: Path, target: Target, have: Mapping[str, str], with_models: bool, progress: Progress
) -> Bundle:
    names = [re.sub(r"[^\w.-]+", "-", recipe.name) for recipe in recipes]
    if len({name.lower() for name in names}) < len(names):
        raise UsageError("two of the recipes have the same name", "Give each once, or give them different names.")
    with collecting(progress) as parts:
        for name, recipe in zip(names, recipes, strict=True):
            parts.add_recipe(name, recipe, "converted" if with_models else None)
        return write_bundle(parts.paths, names, output, target, have, progress)


def write_bundle(
    parts: Mapping[str, Path],
    names: Sequence[str],
    output: Path,
    target: Target,
    have: Mapping[str, str],
    progress: Progress,
) -> Bundle:
    paths = {**parts, **program_parts(target, have, progress)}
    hashes = {name: hash_shown(path, progress) for name, path in sorted(paths.items())}
    manifest = Manifest(platform=target.platform, python=target.python, recipes=tuple(names), files=hashes)
    output.parent.mkdir(parents=True, exist_ok=True)
    with progress.step(f"Writing {output.name}"):
        _write(output, paths, manifest)
    return Bundle(**dict(manifest), path=str(output), bytes=output.stat().st_size, sha256=hash_shown(output, progress))


def program_parts(target: Target, have: Mapping[str, str], progress: Progress) -> dict[str, Path]:
    """Return the harness and its wheels, which are downloaded once."""
    pins = files.sha256(installation.PROJECT / "constraints.txt")[:12]
    folder = cache.entry("bundles", f"wheels-{target.platform}-{target.python}-{pins}")
    with cache.making(folder, progress), progress.step(f"Getting wheels for {target.platform}, Python {target.python}"):
        wheels = {f"wheels/{each.name}": each for each in wheels_for(target, have, folder)}
    return wheels | {f"harness/{name}": path for name, path in installation.source_files().items()}


@contextmanager
def collecting(progress: Progress, may_hold_secrets: bool = False) -> Iterator["_Parts"]:
    with tempfile.TemporaryDirectory(prefix="llama-harness-") as scratch, ExitStack() as held:
        yield _Parts(Path(scratch), held, progress, may_hold_secrets)


@dataclass
class _Parts:
    scratch: Path
    held: ExitStack
    progress: Progress
    may_hold_secrets: bool
    paths: dict[str, Path] = field(default_factory=dict)
    """By their names in the bundle."""

    def add_recipe(
        self, name: str, recipe: Recipe, models: Models, with_files: bool = True, is_cell: bool = False
    ) -> None:
        data = recipe.model_dump(mode="json", exclude_defaults=True)
        data.setdefault("model", {})  # a command line must be told that the canary is meant
        if with_files:
            self._add_files(name, recipe, data, models, is_cell)
        if not self.may_hold_secrets and secrets_of(recipe).hide_in(data) != data:
            hint = "Take it out of the recipe, and give it on the other machine with --set or in the environment."
            raise UsageError(f"the recipe {name} holds a secret, which would be written into the bundle", hint)
        self.add_text(f"recipes/{name}.yaml", yaml.safe_dump(data, sort_keys=False))

    def add_text(self, name: str, text: str) -> None:
        self.paths[name] = self.scratch / name.replace("/", "-")
        self.paths[name].write_text(text, encoding="utf-8")

    def _add_files(self, name: str, recipe: Recipe, data: dict[str, Any], models: Models, is_cell: bool) -> None:
        if not recipe.artifact or models != "as it is":
            data["source"]["from"] = [
                self._add_source(recipe.source),
                *(each.model_dump() for each in recipe.source.from_ if recipe.build.wheel and isinstance(each, Sdist)),
            ]
        if recipe.compare and recipe.compare.against:
            data["compare"]["against"]["from"] = [self._add_source(recipe.compare.against)]
        if recipe.artifact and models != "as it is":
            self.progress.notice(
                f"{name}: the artifact is left out. {_ADD if is_cell else 'Name it on the target, as with --bin-dir.'}"
            )
        if models == "converted" and (recipe.model.path != CANARY or any(by_key(recipe.model))):
            data["model"] = self._add_model(name, recipe)
        elif not models and recipe.model.path != CANARY:
            self.progress.notice(f"{name}: the model is left out. {_ADD}")
        for key in (*_SMALL_FILES, *(_LARGE_FILES if models == "as it is" else ())):
            section, last = _section(data, key)
            if last in section:
                section[last] = self._carried(section[last], key)
        for each in input_files(recipe) if is_cell else ():
            self._add_from_a_command(each, data, bool(models))
        self._name_the_rest(name, recipe, models)

    def _name_the_rest(self, name: str, recipe: Recipe, models: Models) -> None:
        carried = set(self.paths.values())
        for each in input_files(recipe):
            if (
                is_file(each.paths[0])
                and each.paths[0] not in carried
                and not (models and each.key.startswith("model."))
            ):
                self.progress.notice(f"{name}: {each.paths[0]} is left out. The target needs it at the same path.")

    def _add_source(self, pin: Pin) -> str:
        """The file is kept, because git never packs a commit into the same bytes twice."""
        folder = cache.entry("bundles", f"source-{pin.commit}")
        self.held.enter_context(cache.using(folder))
        packed = folder / f"{pin.commit}.bundle"
        with cache.making(folder, self.progress), cache.using(tree_for(pin.commit)):
            folder.mkdir(exist_ok=True)
            if not packed.exists():
                _pack_commit(ensure_source(pin, self.progress), pin.commit, made := self.scratch / pin.commit)
                with files.replacing(packed) as scratch:
                    shutil.copyfile(made, scratch)
        self.paths[f"sources/{packed.name}"] = packed
        return f"../sources/{packed.name}"

    def _carried(self, value: Any, key: str) -> Any:
        """Add the files that a setting names, and return it with their new paths. Each keeps its name."""
        if isinstance(value, dict):
            return value | {"path": self._carried(value["path"], key)}
        if isinstance(value, list):
            return [self._carried(each, key) for each in value]
        path = Path(value or "")
        if not (path.is_absolute() and os.path.exists(path)):  # noqa: PTH110
            return value
        inside = _programs_at(path) if key == "artifact.bin_dir" else _files_at(path)
        return self._add(path, inside, path.parent.parent if key == "artifact.bin_dir" else path.parent)

    def _add(self, path: Path, inside: Iterable[Path], top: Path, folder: str = "files") -> str:
        folder = f"{folder}/{hashlib.sha256(os.fsencode(path)).hexdigest()[:8]}"
        self.paths |= {f"{folder}/{each.relative_to(top)}": each for each in inside}
        return f"../{folder}/{path.relative_to(top)}"

    def _add_from_a_command(self, file: InputFile, data: dict[str, Any], with_models: bool) -> None:
        """A secret's file lies among the recipes, which a host does not keep."""
        key, _, index = file.key.partition("[")[0].rpartition(".")
        if key not in _COMMANDS:
            return
        section, last = _section(data, key)
        flag, word = ("", *section[last])[int(index) : int(index) + 2]
        path = Path(word) if ROUTER.has(flag) else file.paths[0]
        is_secret = file.is_secret or "mcp" in flag
        stays = (is_secret and not self.may_hold_secrets) or (file.paths[0].suffix == ".gguf" and not with_models)
        # A preset names further files by their paths on this host.
        if is_file(file.paths[0]) and str(path) in word and not (stays or is_compiled(path) or "preset" in flag):
            moved = self._add(path, file.paths, path.parent, "recipes/secret" if is_secret else "files")
            section[last][int(index)] = word.replace(str(path), moved)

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


def _section(data: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    *parents, last = key.split(".")
    return reduce(lambda outer, part: outer.get(part) or {}, parents, data), last


def _files_at(path: Path) -> Iterator[Path]:
    inside = (each for each in path.rglob("*") if ".git" not in each.relative_to(path).parts)
    return filter(is_file, (*with_shards(path), *inside))


def _programs_at(path: Path) -> Iterator[Path]:
    """Yield an archive, or programs with their libraries. Of the system's prefix, only llama.cpp's own are taken."""
    if is_file(path) and not is_compiled(path):
        return iter([path])
    folder = path.parent if is_file(path) else path / "bin" if (path / "bin").is_dir() else path
    if is_pack(folder):
        return _files_at(folder.parent)
    beside = [path, *(each for each in folder.iterdir() if re.match(r"lib|llama|ggml|test-|.*\.metal", each.name))]
    is_shared = folder.parent in (Path("/"), Path("/usr"), Path("/usr/local"), Path("/opt/homebrew"))
    of_prefix = () if any(folder.glob("libllama.*")) else folder.parent.glob("lib*/lib*.*")
    libraries = (each for each in of_prefix if each.suffix != ".a" and (not is_shared or is_llama_library(each.name)))
    return filter(is_file, (*beside, *libraries))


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
