"""Compute the fingerprint of a run."""

from harness.schema.fingerprint import Fingerprint
from harness.schema.recipe import Recipe


def fingerprint_of(recipe: Recipe) -> Fingerprint:
    """Called with the recipe as it was given, before secrets are hidden and before any work starts."""
    return Fingerprint()
