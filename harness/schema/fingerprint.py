"""What makes two runs the same run."""

from harness.schema.base import Frozen


class Fingerprint(Frozen):
    """Digests of everything that can change a verdict."""
