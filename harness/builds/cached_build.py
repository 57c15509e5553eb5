"""Keep one cached folder for each distinct build, and reuse it only if its files have their recorded hashes."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from harness.backends import is_on
from harness.builds import outside_files, source
from harness.builds.binaries import Binaries, hash_folder, is_program
from harness.builds.cleanup import remove_but_models
from harness.builds.cmake import Configured, Project
from harness.builds.compiler_defects import corrected
from harness.builds.probe import preflight
from harness.builds.source import ReadPatch
from harness.builds.toolchain import Toolchain, cmake_options, find_toolchain, targets_this_hosts_gpus
from harness.builds.wheel import build_wheel
from harness.errors import PrerequisiteError, StageError
from harness.recipe.inputs import build_files, is_file
from harness.recipe.validation import nearest
from harness.schema.base import Frozen
from harness.schema.build import APP, CLI, SERVER, SUBCOMMANDS, Build, Compiler, HostNeeds, Source
from harness.schema.recipe import Recipe, Sdist
from harness.system import cache, files, host, locks
from harness.system.host import find_gpus
from harness.system.progress import Progress
from harness.toolkits import architectures

_STAMP = "stamp.json"
_SPECIAL_TO_CMAKE = re.compile(r'[";$\\\[\]\n]')


class Stamp(Frozen):
    """What a successful build made. It is written last."""

    key: str
    origin: str
    tag: str | None
    options: dict[str, str]
    compilers: dict[str, Compiler]
    programs: tuple[str, ...]
    files: dict[str, str]
    architectures: tuple[str, ...] | None
    needs: HostNeeds | None
    cpu_features: dict[str, tuple[str, ...]]
    corrections: tuple[str, ...]


@contextmanager
def built(
    recipe: Recipe, extras: Sequence[str], logs: Path, progress: Progress, *, will_run: bool = False
) -> Iterator[Binaries]:
    """Yield the recipe's targets, and those of `extras` that the commit has. `clean` leaves them alone meanwhile."""
    toolchain, patches = find_toolchain(recipe), source.read_patches(recipe.source)
    extras = [name for name in extras if not (APP in recipe.build.targets and name in SUBCOMMANDS)]
    key = _key(recipe, toolchain, patches)
    folder = cache.folder("builds") / f"{recipe.backend}-{recipe.source.commit[:12]}-{key[:12]}"
    with cache.using(folder):
        with cache.making(folder, progress), ThreadPoolExecutor() as pool:
            # Someone who has edited the tree must not think that the edit is being tested.
            checking = pool.submit(_check_any_tree, recipe.source.commit)
            proven = _proven_stamp(folder, key, progress)
            checking.result()
            project = Project(folder, recipe, toolchain, logs)
            if changed := outside_files.changed_since_build(folder):
                progress.notice(f"{changed[0]} has changed since {folder.name} was built. Building it again.")
                # ccache then compares preprocessed source: an entry that a sloppy ccache made lists no system header.
                proven, project = None, project.with_variables(CCACHE_NODIRECT="1")
            if proven and changed == [] and all(name in proven.files for name in extras if name in proven.programs):
                stamp, is_reused = proven, True
            else:
                with locks.share_host(progress):
                    stamp, is_reused = _build(project, key, patches, extras, proven, will_run, progress), False
        tag = stamp.tag if stamp.tag == recipe.source.tag else None
        wanted = {*recipe.build.targets, *extras}
        unwanted = {name for name in stamp.files if recipe.build.targets and is_program(name) and name not in wanted}
        yield Binaries(
            Source(commit=recipe.source.commit, tag=tag, origin=stamp.origin, patches=tuple(p.named for p in patches)),
            Build(
                backend=recipe.backend,
                options=stamp.options,
                compilers=stamp.compilers,
                files={name: digest for name, digest in stamp.files.items() if name not in unwanted},
                reused=is_reused,
                bin_dir=str(folder / "build/bin"),
                architectures=stamp.architectures,
                needs=stamp.needs,
                cpu_features=stamp.cpu_features,
                corrections=stamp.corrections,
            ),
        )


def _check_any_tree(commit: str) -> None:
    with cache.using(tree := source.tree_for(commit)):
        if tree.exists():
            source.check_tree(tree, commit)


def _key(recipe: Recipe, toolchain: Toolchain, patches: Sequence[ReadPatch]) -> str:
    options = cmake_options(recipe, toolchain)
    flags = [*options.values(), *toolchain.identity.values()]
    native = is_on(options["GGML_NATIVE"]) or any("=native" in value for value in flags)
    inputs: dict[str, object] = {
        "commit": recipe.source.commit,
        "options": options,
        # Our own defaults may go unused; the recipe's may not. Asking for one must not reuse an unchecked build.
        "asked": sorted(recipe.build.options),
        "toolchain": toolchain.identity,
        "cpu": host.cpu_identity() if native else None,
        "gpus": _gpu_identity(toolchain) if targets_this_hosts_gpus(recipe, toolchain) else [],
    }
    optional = {
        "files": _hash_named_files(recipe, toolchain),
        "patches": [each.named.sha256 for each in patches],
        "targets": sorted(recipe.build.targets),
        "wheel": [each.sha256 for each in recipe.source.from_ if isinstance(each, Sdist) and recipe.build.wheel],
    }
    inputs |= {name: value for name, value in optional.items() if value}
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()


def _hash_named_files(recipe: Recipe, toolchain: Toolchain) -> dict[str, str]:
    """Hash the files that options and variables name. Variables from the shell count too."""
    variables = {name[1:]: value for name, value in toolchain.identity.items() if name.startswith("$")}
    paths = (path for each in build_files(recipe.build.options, variables) for path in each.paths)
    return {str(path): files.sha256(path) for path in paths if is_file(path) and os.access(path, os.R_OK)}


def _gpu_identity(toolchain: Toolchain) -> list[str]:
    kinds = sorted({gpu.architecture for gpu in find_gpus() if gpu.architecture})
    # Among unlike cards, `native` means the visible ones.
    visible = sorted(f"{name}={value}" for name, value in toolchain.env.items() if name.endswith("_VISIBLE_DEVICES"))
    return [*kinds, *visible] if len(kinds) > 1 else kinds


def _proven_stamp(folder: Path, key: str, progress: Progress) -> Stamp | None:
    try:
        stamp = Stamp.model_validate_json((folder / _STAMP).read_bytes())
    except (FileNotFoundError, ValidationError):
        return None
    if stamp.key == key and hash_folder(folder / "build/bin", progress) == stamp.files:
        return stamp
    progress.notice(f"The files of {folder.name} are not the ones that were built. Building it again.")
    return None


def _build(
    project: Project,
    key: str,
    patches: Sequence[ReadPatch],
    extras: Sequence[str],
    proven: Stamp | None,
    will_run: bool,
    progress: Progress,
) -> Stamp:
    """Build from scratch or, in a folder with a valid stamp, add the programs or the list that it lacks."""
    from harness.builds.host_needs import needs_of  # imports pyelftools

    folder, pin = project.folder, project.recipe.source
    if odd := _SPECIAL_TO_CMAKE.search(str(folder)):
        summary = f"CMake cannot build in {cache.root()}, because of the {odd[0]!r} in that path"
        raise PrerequisiteError(summary, "Set LLAMA_HARNESS_CACHE to another folder.")
    with cache.using(source.tree_for(pin.commit)):
        tree = source.ensure_source(pin, progress, project.logs / "source.log")
        if not proven:
            (folder / _STAMP).unlink(missing_ok=True)
            preflight(project.recipe, project.toolchain, tree, project.logs / "probe.log", will_run, progress)
            remove_but_models(folder)
            folder.mkdir(exist_ok=True)
        if patches:  # also to add a program, since nothing guards the copy against edits
            source.copy_and_patch(tree, patches, folder / "source", project.logs / "source.log")
        elif not proven:
            (folder / "source").symlink_to(Path("../../sources") / tree.name)
        project, corrections = corrected(project, cmake_options(project.recipe, project.toolchain))
        for correction in corrections:
            progress.notice(correction)
        configured, targets = _compile(project, extras, proven, progress)
        source.check_tree(tree, pin.commit)
        origin, tag = source.origin_of(tree), source.confirmed_tag(tree)
    binaries, nvcc = folder / "build/bin", project.toolchain.compilers.get("CUDA")
    hashes = hash_folder(binaries, progress)
    if missing := [target for target in targets if target not in hashes]:
        raise StageError("build-environment", "build", f"the build made no bin/{missing[0]}", "Check build.options.")
    stamp = Stamp(
        key=key,
        origin=origin,
        tag=tag,
        options=configured.options,
        compilers=configured.compilers,
        programs=configured.programs,
        files=hashes,
        architectures=architectures(binaries.glob("*"), nvcc) if nvcc else None,
        needs=needs_of(binaries / name for name in hashes if not name.endswith(".whl")),
        cpu_features=project.cpu_features(),
        corrections=corrections,
    )
    outside_files.write_list(project)
    files.write_text(folder / _STAMP, stamp.model_dump_json(indent=2))
    return stamp


def _compile(
    project: Project, extras: Sequence[str], proven: Stamp | None, progress: Progress
) -> tuple[Configured, list[str]]:
    """Return what CMake reports, and the programs that were built."""
    recipe, options = project.recipe, cmake_options(project.recipe, project.toolchain)
    if recipe.build.wheel:
        return replace(build_wheel(project, options, progress), programs=()), []
    if proven:
        configured = Configured(proven.options, proven.compilers, proven.programs)
    else:
        with progress.step("Configuring"):
            configured = project.configure(options)
    for name in (own := recipe.build.targets or (CLI,)):
        if name not in configured.programs:
            needs = "It needs LLAMA_BUILD_TOOLS, LLAMA_BUILD_COMMON and LLAMA_BUILD_SERVER."
            hint = needs if name in (CLI, SERVER) else f"Check build.targets; {nearest(name, configured.programs)}"
            raise StageError("build-environment", "build", f"with these options there is no {name} to build", hint)
    further = [*extras, *(proven.files if proven else ())]  # the stamp will vouch for the earlier programs too
    targets = list(dict.fromkeys([*own, *(name for name in further if name in configured.programs)]))
    with progress.step(f"Building {', '.join(targets)} for {recipe.backend}") as advance:
        project.compile(targets, advance)
    return configured, targets
