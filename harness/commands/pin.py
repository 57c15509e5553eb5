"""Resolve a tag, branch or commit, and write a pin file."""

import re
from contextlib import suppress
from pathlib import Path

from harness.builds.git import UnavailableError, find_ref, git_as_user
from harness.builds.source import ensure_source, moved_tag, tree_for
from harness.errors import StageError, UsageError
from harness.recipe import pins, shipped
from harness.redaction import HIDDEN, hide_logins
from harness.schema.recipe import UPSTREAM, Pin
from harness.system import cache
from harness.system.progress import Progress


def write_pin(ref: str, source: str | None, output: Path | None, progress: Progress) -> tuple[Pin, Path]:
    if not re.fullmatch(r"\w[\w./+-]*", ref):
        raise UsageError(f"{ref!r} is not the name of a tag, branch or commit", "Give one such as v0.7.0 or master.")
    place = str(pins.anchored(source or UPSTREAM, Path.cwd()))
    path = output or shipped.LOCAL_PINS / f"{ref.replace('/', '-')}.yaml"
    earlier = [pins.read(path)] if path.exists() else []
    pin = resolve(ref, place, progress)

    for known in (*earlier, *(known for known in pins.all_shipped() if place in known.from_)):
        if pin.tag and known.tag == pin.tag and known.commit != pin.commit:
            raise moved_tag(pin.tag, known.commit, pin.commit, place)
    # A pin gets committed, so a login stays out of it: git's credential helpers supply that.
    places = [hide_logins(place).replace(f"{HIDDEN}@", "")]
    same = [known for known in (*earlier, *pins.all_shipped()) if known.commit == pin.commit]
    pin = pin.model_copy(update={"from_": tuple(dict.fromkeys([*places, *(p for k in same for p in k.from_)]))})
    for known in earlier:
        if known.commit != pin.commit:
            progress.notice(f"{path} was at {known.commit}.")
    pins.write(pin, path)
    return pin, path


def resolve(ref: str, place: str, progress: Progress) -> Pin:
    if re.fullmatch("[0-9a-fA-F]{40}", ref):
        # A commit may have no ref, so only fetching it proves that it exists.
        pin = Pin.model_validate({"commit": ref, "from": [place]})
        with cache.using(tree_for(pin.commit)):
            ensure_source(pin, progress)
        return pin
    try:
        found = find_ref(place, [f"refs/tags/{ref}", ref if ref == "HEAD" else f"refs/heads/{ref}"])
    except UnavailableError as error:
        hint = "Give a URL, clone or bundle with --source."
        raise StageError("source", "source", hide_logins(f"{place}: {error}"), hint) from None
    if found:
        return Pin(commit=found[1], tag=ref if found[0] == f"refs/tags/{ref}" else None)
    if Path(place).is_dir():
        with suppress(UnavailableError):
            return Pin(commit=git_as_user("rev-parse", "--verify", f"{ref}^{{commit}}", cwd=Path(place)).strip())
    hint = "Check the spelling. A commit needs all 40 digits, unless --source is a local clone."
    raise StageError("source", "source", f"{hide_logins(place)} has no tag or branch named {ref}", hint)
