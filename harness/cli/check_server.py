"""The command that checks a server which already runs."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from harness.cli import options, progress
from harness.cli.options import Placement
from harness.cli.output import reporting_errors
from harness.cli.recorded import conclude


def check_server(
    url: Annotated[str, Argument(metavar="URL", help="The server's address, such as http://127.0.0.1:9931.")],
    model: options.Model = None,
    recipe: Annotated[
        str | None,
        Option("--recipe", metavar="RECIPE", help="Hold it to this recipe's commit, backend, model and set."),
    ] = None,
    log: Annotated[
        Path | None, Option("--log", metavar="FILE", help="The server's log at -lv 4, for placement.")
    ] = None,
    no_placement: Annotated[bool, Option("--no-placement", help="Leave that check out: a pass needs no log.")] = False,
    no_identity: Annotated[bool, Option("--no-identity", help="Pass although its model cannot be hashed.")] = False,
    expect: Annotated[Placement | None, Option(case_sensitive=False, help="Fail on any other placement.")] = None,
    api_key: Annotated[str | None, Option(metavar="KEY", envvar="LLAMA_API_KEY", help="The server's API key.")] = None,
    pin: options.Pin = None,
    bin_dir: options.BinDir = None,
    image: options.Image = None,
    wheel: options.Wheel = None,
    python: options.Python = None,
    overrides: options.Overrides = None,
    logs: options.Logs = Path("logs"),
    as_json: options.Json = False,
) -> None:
    """Check a llama-server that already runs: its model, placement, template and answers.

    Example: llama-harness check-server http://127.0.0.1:9931 --model model.gguf --log server.log --expect full
    """
    from harness.commands.check_server import Asked
    from harness.commands.check_server import check_server as run
    from harness.recipe.load import artifact_overrides

    overrides = [*artifact_overrides(bin_dir=bin_dir, image=image, wheel=wheel, python=python), *(overrides or ())]
    asked = Asked(url, recipe, model, pin, expect and expect.value, overrides, log, no_placement, no_identity, api_key)
    with reporting_errors(as_json):
        conclude(partial(run, asked, logs, progress.for_stderr()), logs, as_json)
