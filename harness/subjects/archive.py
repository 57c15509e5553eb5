"""Binaries packed with their build's record, to be verified on another host."""

import shutil
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.builds.binaries import Binaries, hash_folder
from harness.errors import StageError, UsageError
from harness.models.derived import need_room
from harness.records import store
from harness.records.recorder import Attempt
from harness.schema.record import Record
from harness.system import cache, files

_MOST_MEMBERS = 2000


def export(record: Record, folder: Path, target: Path) -> None:
    assert record.build
    binaries = Path(record.build.bin_dir)
    target.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(target) as scratch, tarfile.open(scratch, "w:gz", compresslevel=6) as archive:
        for name in (store.RECORD, *record.files):
            archive.add(folder / name, name, filter=_without_owner)
        for name in sorted({*record.build.files, *((binaries / name).resolve().name for name in record.build.files)}):
            archive.add(binaries / name, f"bin/{name}", filter=_without_owner)


def _without_owner(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


def is_pack(bin_dir: Path) -> bool:
    return bin_dir.is_file() or (bin_dir.name == "bin" and (bin_dir.parent / store.RECORD).is_file())


@contextmanager
def unpacked(bin_dir: Path, attempt: Attempt) -> Iterator[Binaries]:
    if not bin_dir.is_file():
        yield _checked(bin_dir.parent, attempt)
        return
    folder = cache.folder("packs") / f"pack-{files.sha256(bin_dir)[:12]}"
    with cache.using(folder):
        with cache.making(folder, attempt):
            if not folder.exists():
                with attempt.step(f"Unpacking {bin_dir.name}"):
                    _extract(bin_dir, folder)
        yield _checked(folder, attempt)


def _extract(pack: Path, folder: Path) -> None:
    scratch = folder.with_name(f".{folder.name}")
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        with tarfile.open(pack) as archive:
            for count, member in enumerate(archive):
                if count > _MOST_MEMBERS:
                    raise tarfile.TarError(f"it has over {_MOST_MEMBERS} files")
                need_room(scratch, member.size, "the pack")
                archive.extract(member, scratch, filter="data")
        scratch.mkdir(exist_ok=True)
        scratch.rename(folder)
    except (tarfile.TarError, EOFError, zlib.error, KeyError) as error:
        raise _bad(f"{pack.name} cannot be unpacked: {error}") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _checked(folder: Path, attempt: Attempt) -> Binaries:
    try:
        stored = store.read(folder)
    except UsageError:
        raise _bad("this is no pack: it has no readable build record") from None
    record, recipe = stored.record, attempt.recipe
    if not (stored.is_sealed and record.verdict == "pass" and record.source and record.build and record.recipe):
        raise _bad("the pack's record was edited, or is not of a build from source that passed")
    found = hash_folder(folder / "bin", attempt)
    if changed := sorted({name for name, _ in found.items() ^ record.build.files.items()}):
        raise _bad(f"{', '.join(changed[:3])} in {folder / 'bin'} is not what the pack's build made")
    theirs, ours = record.recipe.build, recipe.build
    wanted = {"commit": recipe.source.commit, "backend": recipe.backend, **ours.options, **ours.env}
    built = {"commit": record.source.commit, "backend": record.build.backend, **theirs.options, **theirs.env}
    for name, value in wanted.items():
        if built.get(name) != value:
            summary = f"the pack was built with {name} {built.get(name) or 'unset'}, and the recipe wants {value}"
            raise StageError("source", "build", summary, "Use the recipe and the --pin that it was built with.")
    # The record must say how the binaries that ran were built.
    attempt.note(recipe=recipe.model_copy(update={"build": theirs}))
    update = {"reused": True, "bin_dir": str(folder / "bin"), "pack": record.id}
    return Binaries(record.source, record.build.model_copy(update=update))


def _bad(summary: str) -> StageError:
    return StageError("source", "build", summary, "Copy the pack again, or make one with `build --export`.")
