"""The secrets of a run, and hiding them if the harness is killed."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.records.store import RECORD
from harness.redaction import Secrets
from harness.schema.recipe import Recipe
from harness.system import guardian_pipe


def secrets_of(recipe: Recipe | None, api_key: str | None = None) -> Secrets:
    """Collect the secrets of the environment, of a recipe and of a server's API key."""
    secrets = Secrets.of_shell(os.environ) | Secrets.among([{"API_KEY": api_key or ""}], ())
    if recipe is None:
        return secrets
    places = [place for place in recipe.source.from_ if isinstance(place, str)]
    secrets |= Secrets.among([recipe.build.env, recipe.build.options, recipe.run.env], places)
    secrets |= Secrets.among([], recipe.run.args)
    if recipe.artifact:
        settings = (word.removeprefix("--env=").partition("=") for word in recipe.artifact.image_options)
        secrets |= Secrets.among([{name: value} for name, _, value in settings], ())
    if server := recipe.server:
        secrets |= Secrets.among([{"API_KEY": os.environ.get(server.api_key_env or "", "")}], server.args)
        secrets |= Secrets.among([], server.client)
        secrets |= Secrets.among([], server.held_out.command if server.held_out else ())
    return secrets


@contextmanager
def hidden_if_killed(folder: Path, secrets: Secrets) -> Iterator[None]:
    """Have the guardian hide the secrets in a run's folder if the harness is killed inside this block.

    Blocks may be nested, to add secrets. The record is left alone: it is sealed, and written without secrets.
    """
    key = uuid.uuid4().hex
    guardian_pipe.add_task(key, {"folder": str(folder.absolute()), "secrets": secrets.values, "except": RECORD})
    try:
        yield
    finally:
        guardian_pipe.remove_task(key)
