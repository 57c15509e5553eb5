"""Repositories on Hugging Face. huggingface_hub finds the user's token itself, so it never passes through here."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from harness.errors import HarnessError, bad_model
from harness.models.derived import Made, made, need_room
from harness.models.safetensors_folder import Use, files_for
from harness.schema.model import LineageStep
from harness.schema.recipe import ModelSettings
from harness.system.progress import Progress

_SHARD = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")
_GIT_HASH = re.compile("[0-9a-f]{40}")
_SECONDS = 60


def downloaded(settings: ModelSettings, progress: Progress, use: Use = "model") -> AbstractContextManager[Made]:
    """Download a GGUF, or safetensors with their config. With a full commit hash, a repeat needs no network."""
    assert settings.hf
    repository = settings.hf
    commit = _resolve(repository, settings.revision or "main")
    choice = settings.file or settings.quantize if use == "model" else use
    listed_hashes: dict[str, str] = {}

    def make(folder: Path) -> None:
        import huggingface_hub as hub

        with _asking(repository), progress.step(f"Downloading {repository}") as advance:
            tree = hub.list_repo_tree(repository, revision=commit, recursive=True)
            listed = {each.path: each for each in tree if isinstance(each, hub.RepoFile)}
            names = choose_files(sorted(listed), settings, use)
            absent = [
                name
                for name in names
                if not isinstance(hub.try_to_load_from_cache(repository, name, revision=commit), str)
            ]
            size = sum(listed[name].size for name in absent)
            need_room(Path(hub.constants.HF_HUB_CACHE), size, "the download", "HF_HOME")
            for count, name in enumerate(names):
                advance(count, len(names))
                path = Path(hub.hf_hub_download(repository, name, revision=commit))
                local, lfs = Path(name).name if name.lower().endswith(".gguf") else name, listed[name].lfs
                (folder / local).parent.mkdir(exist_ok=True)
                (folder / local).symlink_to(path.resolve())
                listed_hashes[local] = lfs.sha256 if lfs else listed[name].blob_id

    def accept(folder: Path, hashes: dict[str, str]) -> None:
        # huggingface_hub trusts whatever its cache holds, so a changed file would be recorded as the repository's.
        for name, wanted in listed_hashes.items():
            if wanted != (_git_hash(folder / name) if _GIT_HASH.fullmatch(wanted) else hashes[name]):
                summary = f"the copy of {name} is not the one that {repository} has at {commit[:12]}"
                raise bad_model(summary, f"Remove {(folder / name).resolve()}, and run again.")

    step = LineageStep(step="download", repository=repository, revision=commit, arguments=(choice,) if choice else ())
    return made(step, make, progress, accept)


def _git_hash(path: Path) -> str:
    with path.open("rb") as file:
        start = b"blob %d\0" % path.stat().st_size
        return hashlib.file_digest(file, lambda: hashlib.sha1(start, usedforsecurity=False)).hexdigest()


def choose_files(names: Sequence[str], settings: ModelSettings, use: Use) -> list[str]:
    ggufs = [
        name
        for name in names
        if name.lower().endswith(".gguf") and ("mmproj" not in name.lower() or name == settings.file)
    ]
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
        raise bad_model(
            f"{settings.hf} has {what}", f"Name one in model.file: {', '.join(models[:20]) or 'it has none'}."
        )
    return [name for name in ggufs if _SHARD.sub("", name) == chosen[0]]


def _resolve(repository: str, revision: str) -> str:
    if _GIT_HASH.fullmatch(revision):
        return revision
    import huggingface_hub as hub

    with _asking(f"{repository} at {revision}"):
        commit = str(hub.model_info(repository, revision=revision, timeout=_SECONDS).sha)
    if not _GIT_HASH.fullmatch(commit):
        raise bad_model(f"the hub names no commit for {repository} at {revision}", "Give one in model.revision.")
    return commit


@contextmanager
def _asking(what: str) -> Iterator[None]:
    from huggingface_hub.errors import HfHubHTTPError

    try:
        yield
    except HfHubHTTPError as error:
        hint = "Check the name and the revision. A private or gated repository needs `hf auth login`, or HF_TOKEN."
        raise bad_model(f"the hub answers {error.response.status_code} for {what}", hint) from None
    except Exception as error:
        if isinstance(error, HarnessError) or (isinstance(error, OSError) and error.errno):
            raise
        # Its HTTP client's errors have no common root. Their text can quote the token's header.
        hint = "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, or give a folder with the model."
        raise bad_model(f"{what} could not be fetched: {type(error).__name__}", hint) from None
