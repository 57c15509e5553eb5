"""Notices about settings that will not do what the user expects."""

from collections.abc import Iterator
from pathlib import Path

from harness.processes.context import Context
from harness.processes.observe import has_experts
from harness.programs.flags import flags_to_settings, warn_about_overridden_settings
from harness.programs.ineffective import find_limits, warn_about_ineffective_settings
from harness.schema.settings import RunSettings


def about_flags(context: Context) -> Iterator[str]:
    recipe, flags = context.recipe, context.flags
    yield from warn_about_overridden_settings(recipe.run, "run", recipe.run.args, flags)
    if recipe.server:
        yield from warn_about_overridden_settings(recipe.run, "server", recipe.server.args, flags)
    yield from about_limits(context, flags_to_settings(recipe.run, flags))


def about_limits(context: Context, run: RunSettings) -> Iterator[str]:
    build, model = context.binaries.build, context.model
    names = (name for name in build.files if name.startswith("libggml-cpu") or name == context.binaries.main)
    libraries = [Path(build.bin_dir, name) for name in names]
    return warn_about_ineffective_settings(run, find_limits(run, libraries, model.identity.bytes, has_experts(model)))
