"""Binaries packed with their build's record, to be verified on another host."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.builds.binaries import Binaries, hash_folder
from harness.errors import StageError, UsageError
from harness.models.derived import need_room
from harness.records import store
from harness.schema.recipe import Recipe
from harness.schema.record import Record, SubjectKind
from harness.subjects.base import Installation, Request
from harness.system import cache, files, tar_files
from harness.system.progress import Progress


def export(record: Record, folder: Path, target: Path) -> None:
    assert record.build
    binaries = Path(record.build.bin_dir)
    names = sorted({*record.build.files, *((binaries / name).resolve().name for name in record.build.files)})
    evidence = {name: folder / name for name in (store.RECORD, *record.files)}
    tar_files.pack(target, evidence | {f"bin/{name}": binaries / name for name in names})


@dataclass(frozen=True)
class Pack:
    path: Path
    """The archive, or the folder that it was unpacked into."""
    kind: SubjectKind = "archive"

    @classmethod
    def of_archive(cls, path: Path) -> "Pack":
        try:
            has_record = tar_files.has_member(path, store.RECORD)
        except tar_files.ArchiveError as error:
            raise UsageError(f"{path.name} cannot be read: {error}", "Copy the pack again.") from None
        if not has_record:
            hint = "Unpack it and give --bin-dir the folder that holds llama-cli, or make a pack with `build --export`."
            raise UsageError(f"{path.name} is not a pack: it has no {store.RECORD}", hint)
        return cls(path)

    @contextmanager
    def open(self, request: Request, progress: Progress) -> Iterator[Installation]:
        if self.path.is_dir():
            yield _checked(self.path, request.recipe, progress)
            return
        folder = cache.folder("packs") / f"pack-{files.sha256(self.path)[:12]}"
        with cache.using(folder):
            with cache.making(folder, progress):
                if not folder.exists():
                    with progress.step(f"Unpacking {self.path.name}"):
                        _extract(self.path, folder)
            yield _checked(folder, request.recipe, progress)


def _extract(pack: Path, folder: Path) -> None:
    try:
        tar_files.extract(pack, folder, need_room=lambda size: need_room(folder.parent, size, "the pack"))
    except tar_files.ArchiveError as error:
        raise _bad(f"{pack.name} cannot be unpacked: {error}") from None


def _checked(folder: Path, recipe: Recipe, progress: Progress) -> Installation:
    try:
        stored = store.read(folder)
    except UsageError:
        raise _bad("this is no pack: it has no readable build record") from None
    record = stored.record
    if not (stored.is_sealed and record.verdict == "pass" and record.source and record.build and record.recipe):
        raise _bad("the pack's record was edited, or is not of a build from source that passed")
    found = hash_folder(folder / "bin", progress)
    if changed := sorted({name for name, _ in found.items() ^ record.build.files.items()}):
        raise _bad(f"{', '.join(changed[:3])} in {folder / 'bin'} is not what the pack's build made")
    theirs, ours = record.recipe.build, recipe.build
    wanted = {"commit": recipe.source.commit, "backend": recipe.backend, **ours.options, **ours.env}
    built = {"commit": record.source.commit, "backend": record.build.backend, **theirs.options, **theirs.env}
    for name, value in wanted.items():
        if built.get(name) != value:
            summary = f"the pack was built with {name} {built.get(name) or 'unset'}, and the recipe wants {value}"
            raise StageError("source", "build", summary, "Use the recipe and the --pin that it was built with.")
    update = {"reused": True, "bin_dir": str(folder / "bin"), "pack": record.id}
    return Installation(Binaries(record.source, record.build.model_copy(update=update)), record)


def _bad(summary: str) -> StageError:
    return StageError("source", "build", summary, "Copy the pack again, or make one with `build --export`.")
