"""What `bundle` reports, and the manifest within a bundle."""

from harness.schema.base import Frozen


class Manifest(Frozen):
    platform: str
    python: str
    recipes: tuple[str, ...]
    files: dict[str, str]
    """The SHA-256 of each part."""


class Bundle(Manifest):
    path: str
    bytes: int
    sha256: str
