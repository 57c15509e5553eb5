"""Repositories on Hugging Face. huggingface_hub finds the user's token itself, so it never passes through here."""

import hashlib
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import TypeVar

from harness.errors import HarnessError, PrerequisiteError, StageError, bad_model
from harness.models.derived import Made, made, need_room
from harness.models.safetensors_folder import Use, files_for
from harness.schema.model import LineageStep
from harness.schema.recipe import ModelSettings
from harness.system import cache, files
from harness.system.progress import Progress

T = TypeVar("T")
Listed = dict[str, tuple[Path, str]]
"""Each file of a repository in the hub's cache, with the hash that the hub gives for it."""

_SHARD = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")
_GIT_HASH = re.compile("[0-9a-f]{40}")
_SECONDS = 60
_RETRIES, _LONGEST_WAIT = 5, 300  # the hub counts requests over five minutes
_OFFLINE = "Run once without HF_HUB_OFFLINE, or give a folder with the model."


class _OfflineError(Exception):
    pass


@contextmanager
def downloaded(settings: ModelSettings, progress: Progress, use: Use = "model") -> Iterator[Made]:
    """Download a GGUF, or safetensors with their config. With a full commit hash, a repeat needs no network."""
    assert settings.hf
    commit = _resolve(settings.hf, settings.revision or "main", progress)
    choice = settings.file or settings.quantize if use == "model" else use
    step = LineageStep(step="download", repository=settings.hf, revision=commit, arguments=(choice,) if choice else ())
    with ExitStack() as held:
        try:
            found = held.enter_context(_linked(step, partial(_download, settings, commit, use, progress), progress))
        except _OfflineError:
            # The hub's cache may lack some files, so this step must not be taken for the download itself.
            cached = _in_hub_cache(settings, commit, use)
            progress.notice(f"HF_HUB_OFFLINE is set. Of {settings.hf}, the hub's cache has {', '.join(cached)}.")
            step = step.model_copy(update={"arguments": (*step.arguments, "offline", *cached)})
            found = held.enter_context(_linked(step, lambda: cached, progress))
        with suppress(OSError):  # only now could a run without the network use this commit
            files.write_text(_note_of(settings.hf, settings.revision or "main"), commit)
        yield found


def _note_of(repository: str, revision: str) -> Path:
    return cache.entry("hub-branches", hashlib.sha256(f"{repository} at {revision}".encode()).hexdigest())


def _linked(step: LineageStep, fetch: Callable[[], Listed], progress: Progress) -> AbstractContextManager[Made]:
    listed_hashes: dict[str, str] = {}

    def make(folder: Path) -> None:
        for name, (path, digest) in fetch().items():
            local = Path(name).name if name.lower().endswith(".gguf") else name
            (folder / local).parent.mkdir(exist_ok=True)
            (folder / local).symlink_to(path.resolve())
            listed_hashes[local] = digest

    def accept(folder: Path, hashes: dict[str, str]) -> None:
        # huggingface_hub trusts whatever its cache holds, so a changed file would be recorded as the repository's.
        for name, wanted in listed_hashes.items():
            if wanted != (_git_hash(folder / name) if _GIT_HASH.fullmatch(wanted) else hashes[name]):
                summary = f"the copy of {name} is not the one that {step.repository} has at {step.revision:.12}"
                raise bad_model(summary, f"Remove {(folder / name).resolve()}, and run again.")

    return made(step, make, progress, accept)


def _download(settings: ModelSettings, commit: str, use: Use, progress: Progress) -> Listed:
    import huggingface_hub as hub
    from huggingface_hub.constants import HF_HUB_CACHE, HF_HUB_OFFLINE

    if HF_HUB_OFFLINE:
        raise _OfflineError
    repository, found = str(settings.hf), Listed()
    with progress.step(f"Downloading {repository}") as advance:
        tree = _ask(repository, lambda: list(hub.list_repo_tree(repository, revision=commit, recursive=True)), progress)
        listed = {each.path: each for each in tree if isinstance(each, hub.RepoFile)}
        names = choose_files(sorted(listed), settings, use)
        size = sum(listed[name].size for name in names if not (_snapshot(repository, commit) / name).exists())
        need_room(Path(HF_HUB_CACHE), size, "the download", "HF_HOME")
        for done, name in enumerate(names):
            advance(done, len(names))
            download = partial(hub.hf_hub_download, repository, name, revision=commit)
            path = _ask(repository, download, progress, retries=0)  # this call has retries of its own
            found[name] = Path(path), lfs.sha256 if (lfs := listed[name].lfs) else listed[name].blob_id
    return found


def _in_hub_cache(settings: ModelSettings, commit: str, use: Use) -> Listed:
    """A file there is a link to a blob, which is named by the hash that the hub gave."""
    snapshot = _snapshot(str(settings.hf), commit)
    if not (names := sorted(str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file())):
        raise bad_model(f"HF_HUB_OFFLINE is set, and the hub's cache lacks {settings.hf} at {commit[:12]}", _OFFLINE)
    try:
        paths = {name: snapshot / name for name in choose_files(names, settings, use)}
        if any((shard := _SHARD.search(name)) and int(shard[0][-5:]) > len(paths) for name in paths):
            raise bad_model(f"{settings.hf} lacks a shard", "")
    except StageError as error:
        raise bad_model(f"HF_HUB_OFFLINE is set, and in the hub's cache {error.summary}", _OFFLINE) from None
    return {name: (at, at.readlink().name if at.is_symlink() else files.sha256(at)) for name, at in paths.items()}


def _snapshot(repository: str, commit: str) -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE, f"models--{repository.replace('/', '--')}", "snapshots", commit)


def _git_hash(path: Path) -> str:
    with path.open("rb") as file:
        start = b"blob %d\0" % path.stat().st_size
        return hashlib.file_digest(file, lambda: hashlib.sha1(start, usedforsecurity=False)).hexdigest()


def choose_files(names: Sequence[str], settings: ModelSettings, use: Use) -> list[str]:
    ggufs = [name for name in names if name.lower().endswith(".gguf")]
    ggufs = [name for name in ggufs if "mmproj" not in name.lower() or name == settings.file]
    if use != "model" or not (settings.file or (ggufs and not any(name.endswith(".safetensors") for name in names))):
        return files_for(use, names, str(settings.hf))
    models = sorted({_SHARD.sub("", name) for name in ggufs})
    if settings.file:
        chosen = [name for name in models if name == _SHARD.sub("", settings.file)]
    else:
        named = rf"(^|[-._/]){settings.quantize}\.gguf$"
        chosen = [name for name in models if re.search(named, name, re.IGNORECASE)] or models
    if len(chosen) != 1:
        what = f"no GGUF named {settings.file}" if settings.file else "several GGUF files"
        hint = f"Name one in model.file: {', '.join(models[:20]) or 'it has none'}."
        raise bad_model(f"{settings.hf} has {what}", hint)
    return [name for name in ggufs if _SHARD.sub("", name) == chosen[0]]


def _resolve(repository: str, revision: str, progress: Progress) -> str:
    """Offline, a branch is where the harness or huggingface_hub last saw it."""
    if _GIT_HASH.fullmatch(revision):
        return revision
    import huggingface_hub as hub
    from huggingface_hub.constants import HF_HUB_OFFLINE

    what = f"{repository} at {revision}"
    if HF_HUB_OFFLINE:
        places = (_note_of(repository, revision), _snapshot(repository, "").parent / "refs" / revision)
        if not (notes := [path for path in places if path.is_file()]):
            raise bad_model(f"HF_HUB_OFFLINE is set, and the hub's cache lacks {what}", _OFFLINE)
        commit = files.read_fact(max(notes, key=lambda path: path.stat().st_mtime))
    else:
        commit = str(_ask(what, partial(hub.model_info, repository, revision=revision, timeout=_SECONDS), progress).sha)
    if not _GIT_HASH.fullmatch(commit):
        raise bad_model(f"the hub names no commit for {what}", "Give one in model.revision.")
    return commit


def _ask(what: str, request: Callable[[], T], progress: Progress, retries: int = _RETRIES) -> T:
    from huggingface_hub.errors import HfHubHTTPError

    for attempt in count():
        try:
            return request()
        except Exception as error:
            answers = (each.response for each in (error, error.__cause__) if isinstance(each, HfHubHTTPError))
            if (answer := next(answers, None)) is None:
                if isinstance(error, HarnessError) or (isinstance(error, OSError) and error.errno):
                    raise
                # Its HTTP client's errors have no common root. Their text can quote the token's header.
                hint = "Check the network and HF_ENDPOINT. With HF_HUB_OFFLINE=1, a model in the cache needs neither."
                raise bad_model(f"{what} could not be fetched: {type(error).__name__}", hint) from None
        summary = f"the hub answers {answer.status_code} for {what}"
        if answer.status_code != 429 and answer.status_code < 500:
            hint = "Check the name and the revision. A private or gated repository needs `hf auth login`, or HF_TOKEN."
            raise bad_model(summary, hint)
        header = answer.headers.get("Retry-After") or answer.headers.get("RateLimit", "")
        told = re.search(r"(?:^|\bt=|reset=)(\d+)\b(?! )", header)
        if attempt >= retries or (wait := int(told[1]) if told else 2**attempt) > _LONGEST_WAIT:
            limit = "It limits the rate of requests, less so after `hf auth login`. " * (answer.status_code == 429)
            raise PrerequisiteError(summary, f"{limit}Try again later, or use a cached model with HF_HUB_OFFLINE=1.")
        with progress.step(f"The hub answers {answer.status_code}. Asking again in {wait} s"):
            time.sleep(wait)
    raise AssertionError
