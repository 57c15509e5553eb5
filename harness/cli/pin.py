"""The `pin` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from harness.cli import options, progress
from harness.cli.output import print_json, reporting_errors
from harness.reports.text import inert


def pin(
    ref: Annotated[str, Argument(metavar="REF", help="A tag, a branch or a commit.")],
    source: Annotated[
        str | None, Option("--source", metavar="URL|PATH", help="Where to look. By default, llama.cpp's repository.")
    ] = None,
    output: Annotated[
        Path | None, options.output("--output", "The pin file. By default, recipes/pins/REF.yaml.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Resolve a tag, branch or commit, and write a pin file.

    Example: llama-harness pin master --source ~/src/llama.cpp
    """
    from harness.commands.pin import write_pin

    with reporting_errors(as_json):
        pinned = write_pin(ref, source, output, progress.for_stderr())
    if as_json:
        print_json({**pinned.pin.model_dump(mode="json"), "path": str(pinned.path)})
    else:
        print(inert(f"{ref} is {pinned.pin.commit}"))
        print(inert(f"Wrote {pinned.path}. Use it with --pin {output or pinned.path.stem}"))
