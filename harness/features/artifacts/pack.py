"""Binaries packed with their build's record, to be shipped or verified on another host."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.builds.binaries import Binaries, digest_of, hash_folder
from harness.errors import StageError, UsageError
from harness.features.artifacts.base import Installation, Request
from harness.records import store
from harness.records.fingerprint import hash_file
from harness.schema.build import Artifact, Source
from harness.schema.recipe import Recipe
from harness.schema.record import Record, SubjectKind
from harness.system import tar_files
from harness.system.progress import SILENT, Progress


def export(record: Record, folder: Path, licences: Mapping[str, Path], target: Path) -> None:
    assert record.build
    binaries = Path(record.build.bin_dir)
    names = sorted({*record.build.files, *((binaries / name).resolve().name for name in record.build.files)})
    evidence = {name: folder / name for name in (store.RECORD, *record.files)}
    tar_files.pack(target, {**evidence, **licences, **{f"bin/{name}": binaries / name for name in names}})


def is_pack(bin_dir: Path) -> bool:
    return bin_dir.name == "bin" and (bin_dir.parent / store.RECORD).is_file()


@dataclass(frozen=True)
class PackFolder:
    """A pack that the user has unpacked."""

    path: Path
    artifact: Artifact
    kind: SubjectKind = "archive"

    @classmethod
    def of(cls, path: Path) -> "PackFolder":
        return cls(path, Artifact(kind="folder", name=path.name, sha256=digest_of(hash_folder(path / "bin", SILENT))))

    @contextmanager
    def open(self, request: Request, progress: Progress) -> Iterator[Installation]:
        yield open_pack(self.path, request.recipe, progress)


def open_pack(folder: Path, recipe: Recipe, progress: Progress) -> Installation:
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
    for facts, targets, backends in ((wanted, ours.targets, ours.backends), (built, tuple(found), theirs.backends)):
        facts |= {f"the target {name}": "ON" for name in targets} | {f"the backend {name}": "ON" for name in backends}
    _check_patches(recipe, record.source)
    for name, value in wanted.items():
        if built.get(name) != value:
            summary = f"the pack was built with {name} {built.get(name) or 'unset'}, and the recipe wants {value}"
            raise StageError("source", "build", summary, "Use the recipe and the --pin that it was built with.")
    update = {"reused": True, "bin_dir": str(folder / "bin"), "pack": record.id}
    return Installation(Binaries(record.source, record.build.model_copy(update=update)), record)


def _check_patches(recipe: Recipe, source: Source) -> None:
    """A patch that is not on this host is matched by name. A recipe without any takes over the pack's."""
    ours = [(path.name, hash_file(path)) for path in map(Path, recipe.source.patches)]
    pairs = zip(ours, source.patches, strict=False)
    is_same = all(digest == each.sha256 if digest else name == each.name for (name, digest), each in pairs)
    if ours and not (is_same and len(ours) == len(source.patches)):
        built = ", ".join(each.name for each in source.patches) or "none"
        summary = f"the pack was built with other patches than the recipe's: {built}"
        raise StageError("source", "build", summary, "Use the recipe and the patch files that it was built with.")


def _bad(summary: str) -> StageError:
    return StageError("source", "build", summary, "Copy the pack again, or make one with `build --export`.")
