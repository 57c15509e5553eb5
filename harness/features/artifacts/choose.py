"""The subject that a recipe names, and how its programs are started."""

import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from harness.builds.binaries import Binaries, starts_with
from harness.errors import HarnessError, StageError, UsageError
from harness.features.artifacts.base import Installation, Request, Subject
from harness.features.artifacts.folder import ANSWERING, NO_PROGRAM, PROGRAMS, Folder, is_app, programs_in
from harness.launchers.base import Qemu
from harness.records.fingerprint import hash_file
from harness.schema.build import APP, CLI, SERVER, hash_of_parts
from harness.schema.recipe import Recipe
from harness.schema.record import SubjectKind
from harness.system.progress import Progress

_HINT = f"Give --bin-dir {CLI}, {SERVER} or {APP}, or a folder, an install prefix or an archive that holds one."
_EXECUTABLE = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe", b"#!")


class SourceBuild:
    """A build of the recipe's commit, made now or taken from the cache."""

    kind: SubjectKind = "source"
    artifact = None

    @contextmanager
    def open(self, request: Request, progress: Progress) -> Iterator[Installation]:
        from harness.builds.cached_build import built  # only a build from source needs all that this imports

        with built(request.recipe, request.programs, request.logs, progress, will_run=request.will_run) as binaries:
            if not request.recipe.build.wheel:
                yield Installation(binaries)
                return
            from harness.features.artifacts.binding import Wheel

            made, wheel = binaries.build, Wheel.of(binaries.wheel, None)
            with wheel.open(request, progress) as installed:
                own = installed.binaries.build
                build = made.model_copy(update={"files": own.files, "bin_dir": own.bin_dir, "needs": own.needs})
                yield installed._replace(binaries=replace(installed.binaries, source=binaries.source, build=build))


def subject_for(recipe: Recipe) -> Subject:
    """Find and hash the artifact. Raises `UsageError`, so that a mistake on the command line leaves no record."""
    if (named := recipe.artifact) is None:
        return SourceBuild()
    if named.image:
        from harness.features.artifacts.image import ContainerImage
        from harness.system.containers import find_image

        image = ContainerImage(*find_image(named.image))
        if not named.bin_dir:
            return image
    if named.bin_dir:
        return _at_paths([Path(each) for each in named.paths])
    from harness.features.artifacts.binding import InstalledBinding, Wheel

    return Wheel.of(Path(named.wheel), named.python) if named.wheel else InstalledBinding.of(named.python or "")


def hash_on_this_host(recipe: Recipe) -> str | None:
    """Return the hash of the artifact that a recipe names, or None if it is not here. A damaged file has one too."""
    named = recipe.artifact
    paths = [Path(each) for each in named.paths] if named else []
    hashes = [digest for path in paths if not starts_with(path, *_EXECUTABLE) and (digest := hash_file(path))]
    if paths and len(hashes) == len(paths):
        return hash_of_parts(hashes)
    with suppress(HarnessError, OSError):
        # The image that binaries are run in is a setting of the run, and need not be on this host.
        alone = named.model_copy(update={"image": None}) if named and named.bin_dir else named
        artifact = subject_for(recipe.model_copy(update={"artifact": alone})).artifact
        return artifact.sha256 if artifact else None
    return None


def _at_paths(paths: list[Path]) -> Subject:
    from harness.features.artifacts.archive import Archive
    from harness.features.artifacts.pack import PackFolder, is_pack
    from harness.features.artifacts.unpacked import is_archive

    if absent := [path for path in paths if not os.path.exists(path)]:  # noqa: PTH110
        raise UsageError(f"{absent[0]} does not exist", _HINT)
    if not (others := [path for path in paths if starts_with(path, *_EXECUTABLE) or not is_archive(path)]):
        return Archive.of(paths)
    path = others[0]
    if len(paths) > 1:
        raise UsageError(f"{path} is not a tar or zip archive", "Only archives can be combined into one artifact.")
    if starts_with(path, *_EXECUTABLE):
        programs = _beside_executable(path)
    elif path.is_file():
        raise UsageError(f"{path} is not a program, nor a tar or zip archive that can be read", _HINT)
    else:
        programs = programs_in(path) or programs_in(path / "bin")
    if not programs:
        raise UsageError(f"{path} has {NO_PROGRAM}", _HINT)
    if not os.access(first := next(iter(programs.values())), os.X_OK):
        raise UsageError(f"{first} is not executable", "Fix that with chmod +x.")
    if path.is_dir() and is_pack(first.parent):
        return PackFolder.of(first.parent.parent)
    return Folder.of(programs, f"{path.parent.name}/bin" if path.name == "bin" else path.name)


def _beside_executable(path: Path) -> dict[str, Path]:
    """The program that was named answers the prompt, under any name. It is the server if its name says so."""
    if path.name in set(PROGRAMS) - set(ANSWERING):
        return programs_in(path.parent)
    if is_app(path):
        return {APP: path}
    role = SERVER if "server" in path.name.lower() else CLI
    others = programs_in(path.parent) if path.name in ANSWERING else {}
    return {role: path} | {name: each for name, each in others.items() if name not in (role, CLI)}


@contextmanager
def supply(subject: Subject, request: Request, progress: Progress) -> Iterator[Installation]:
    """Open a subject, and have its programs started where the recipe says: in an image, or under qemu."""
    recipe, named = request.recipe, request.recipe.artifact
    with ExitStack() as held:
        installed = held.enter_context(subject.open(request, progress))
        binaries, artifact = installed.binaries, installed.artifact or subject.artifact
        if named and named.image and named.bin_dir and artifact:
            from harness.features.artifacts.image import ContainerImage
            from harness.system.containers import find_image

            image = ContainerImage(*find_image(named.image))
            held.enter_context(image.files(recipe, progress))
            binaries = replace(binaries, launcher=image.launcher(recipe, _folders_of(binaries)))
            artifact = artifact.model_copy(update={"image": image.artifact.image})
        elif recipe.run.emulate and request.starts_programs:
            machine = needs.machine if (needs := binaries.build.needs) else platform.machine()
            binaries = replace(binaries, launcher=Qemu(recipe.run.emulate, machine))
        if request.starts_programs and not recipe.run.emulate:
            _check_machine(binaries)
        yield installed._replace(binaries=binaries, artifact=artifact)


def _folders_of(binaries: Binaries) -> list[Path]:
    """Return what to mount: the programs' folder, and their prefix's libraries unless that is the system's own."""
    folder = Path(binaries.build.bin_dir)
    if folder.resolve().parent in (Path("/"), Path("/usr")):
        raise UsageError(f"{folder} would hide the image's own", "Give --bin-dir an archive, or a folder of its own.")
    beside = any(Path(folder, name).exists() for name in binaries.build.files if name.startswith("libllama."))
    return [folder, *(() if beside else (each for each in folder.parent.glob("lib*") if each.is_dir()))]


def _check_machine(binaries: Binaries) -> None:
    if (needs := binaries.build.needs) and needs.machine != platform.machine():
        summary = f"the binaries are for {needs.machine}, and this host is {platform.machine()}"
        hint = "Verify them on such a host, or under qemu with run.emulate, such as cortex-a72 for aarch64."
        raise StageError("runtime-environment", "run", summary, hint)
