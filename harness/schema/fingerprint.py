"""What makes two runs the same run."""

from harness.schema.base import Frozen


class Fingerprint(Frozen):
    """The inputs of a run that its stored recipe and `model` do not show. The three together identify the run."""

    files: dict[str, str | None] = {}
    """A digest of each file that a setting names, by `SETTING[POSITION]`. Null if there was no readable file."""
    secrets: dict[str, str] = {}
    """The scrypt digest of each setting in which the record hides a secret, by the setting's dotted key."""
