"""The command that checks a server which already runs."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from harness.cli import options, progress
from harness.cli.options import Placement
from harness.cli.output import reporting_errors
from harness.cli.recorded import conclude
from harness.errors import UsageError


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
    expect: Annotated[Placement | None, Option(case_sensitive=False, help="Fail on any other placement.")] = None,
    api_key: Annotated[str | None, Option(metavar="KEY", envvar="LLAMA_API_KEY", help="The server's API key.")] = None,
    pin: options.Pin = None,
    overrides: options.Overrides = None,
    logs: options.Logs = Path("logs"),
    as_json: options.Json = False,
) -> None:
    """Check a llama-server that already runs: its model, placement, template and answers.

    Example: llama-harness check-server http://127.0.0.1:9931 --model model.gguf --log server.log --expect full
    """
    from harness.commands import check_server as flow
    from harness.recipe.expectations import load_recipe_for_server
    from harness.recipe.server_inputs import read_inputs
    from harness.records.recorder import Attempt

    with reporting_errors(as_json):
        address = flow.base_url(url)
        if log and not log.is_file():
            raise UsageError(f"{log} is not a file", "Give --log a file with the server's output.")
        if no_placement and (log or expect):
            raise UsageError("--no-placement contradicts --log and --expect", "Leave one of them out.")
        changes = [*([f"expect.offload={expect.value}"] if expect else ()), *(overrides or ())]
        resolved, expectations = load_recipe_for_server(recipe, model, pin, changes, not no_placement)
        inputs = read_inputs(resolved, api_key)
        target = flow.Target(
            url=address,
            inputs=inputs,
            log=log,
            check_placement=not no_placement,
            has_model=bool(recipe or model or resolved.model.path != "canary"),
            commit=resolved.source.commit if recipe or pin else None,
            backend=resolved.backend if recipe else None,
            expect=expectations,
        )
        attempt = Attempt(resolved, "check-server", logs, progress.for_stderr(), inputs.api_key)
        if recipe is None:
            attempt.note(recipe=None)
        conclude(attempt, partial(flow.check_server, target=target), logs, as_json)
