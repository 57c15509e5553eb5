"""The `artifact` part of a record: the file or image that was verified."""

import hashlib
from collections.abc import Iterable
from typing import Literal

from harness.schema.base import Frozen


class Declared(Frozen):
    """What the binaries say of themselves. Nothing checks it."""

    version: str | None = None
    commit: str | None = None
    compiler: str | None = None


class Image(Frozen):
    name: str
    id: str
    """The SHA-256 of its configuration, which names every layer by its hash."""
    workdir: str | None = None
    digests: tuple[str, ...] = ()
    """The digests by which registries know it, as NAME@sha256:..."""
    env: dict[str, str] = {}
    """Its own variables that steer llama.cpp, the drivers or the loader."""


class Artifact(Frozen):
    kind: Literal["folder", "archive", "image", "wheel", "python"]
    name: str
    sha256: str
    """Of the file. For an image, its id. For several files, of the lines that sha256sum prints for them."""
    parts: dict[str, str] = {}
    """For several archives, the hash of each. `sha256` is then of these hashes, sorted, with one on each line."""
    image: Image | None = None
    """The image that the programs ran in."""
    declared: Declared = Declared()

    @property
    def label(self) -> str:
        return f"{self.name} ({self.sha256[:12]})"

    @property
    def cache_name(self) -> str:
        """The folder that it is unpacked into."""
        return f"pack-{self.sha256[:12]}"


def hash_of_parts(hashes: Iterable[str]) -> str:
    """Return one hash for several archives, whatever their names and their order. One archive keeps its own."""
    lines = "".join(f"{each}\n" for each in sorted(set(hashes)))
    return lines[:-1] if lines.count("\n") == 1 else hashlib.sha256(lines.encode()).hexdigest()
