"""The commands that verify a build, the harness itself, a running server or any program."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from harness.cli import options, progress
from harness.cli.options import RecipeFlags
from harness.cli.output import conclude, finish
from harness.errors import UsageError


def verify(
    recipe: options.RecipeName = "cpu",
    line: options.Line = None,
    *,
    flags: RecipeFlags,
    deep: options.Deep = False,
    soak: options.Soak = None,
    keep_serving: options.KeepServing = False,
    trust_record: options.TrustRecord = False,
    logs: options.Logs = Path("logs"),
    as_json: options.Json = False,
) -> None:
    """Build llama.cpp, run a prompt, prove where the model ran, and write a record.

    Example: llama-harness verify vulkan --model model.gguf --set expect.device=Radeon

    Example: llama-harness verify cuda -- llama-server -m model.gguf -c 8192 -np 4
    """
    from harness.commands.verify import verify

    if Path(recipe).name == "llama-server":
        raise UsageError("the recipe is missing", "Name the backend first, as in: verify cuda -- llama-server -m FILE")
    flags = flags.with_line(line).with_set(server__soak__duration=soak)
    load = partial(flags.load, deep=deep, trust_record=trust_record)
    conclude(partial(verify, recipe, load=load, keep_serving=keep_serving), logs, as_json)


def self_test(
    recipe: options.RecipeName = "cpu",
    *,
    flags: RecipeFlags,
    deep: options.Deep = False,
    keep_serving: options.KeepServing = False,
    trust_record: options.TrustRecord = False,
    logs: options.Logs = Path("logs"),
    as_json: options.Json = False,
) -> None:
    """Prove the harness on this host: the recipe must pass, and runs with planted faults must fail.

    Example: llama-harness self-test cuda --deep
    """
    from harness.commands.self_test import self_test
    from harness.reports.screens.host import of_self_test

    loaded = flags.load(recipe, deep=deep, trust_record=trust_record)
    found = self_test(loaded, logs, progress.for_stderr(), keep_serving=keep_serving)
    finish(found, [of_self_test(found)], as_json, found.exit_code)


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
    expect: options.Expect = None,
    api_key: Annotated[str | None, Option(metavar="KEY", envvar="LLAMA_API_KEY", help="The server's API key.")] = None,
    deep: Annotated[bool, Option("--deep", help="Also compare answers of callers at once, and cached ones.")] = False,
    soak: options.Soak = None,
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
    from harness.commands.check_server import Asked, check_server

    flags = RecipeFlags(model, pin, None, bin_dir, image, wheel, python, overrides)
    changes = flags.with_set(server__soak__duration=soak, witnesses__arithmetic=deep and "on").changes()
    asked = Asked(url, recipe, model, pin, expect and expect.value, changes, log, no_placement, no_identity, api_key)
    conclude(partial(check_server, asked), logs, as_json)


def watch(
    command: Annotated[list[str], Argument(metavar="-- PROGRAM [ARGUMENT]...", help="What to run.")],
    expect: options.Expect = None,
    backend: Annotated[str | None, Option(metavar="NAME", help="Fail if the weights are on another backend.")] = None,
    overrides: Annotated[
        list[str] | None, Option("--set", metavar="expect.KEY=VALUE", help="Another expectation. Repeatable.")
    ] = None,
    enforce: Annotated[bool, Option("--enforce", help="Kill the program at the first graph that fails.")] = False,
    logs: options.Logs = Path("logs"),
    as_json: options.Json = False,
) -> None:
    """Run any program that uses llama.cpp, prove where its models ran, and write a record.

    The program keeps its input, output and signals. The verdict goes to stderr, and is the exit code.

    Example: llama-harness watch --expect full -- python app.py
    """
    from harness.commands.watch import watch

    watching = partial(watch, command, offload=expect and expect.value, backend=backend, overrides=overrides or ())
    conclude(partial(watching, enforce=enforce, stdout_to_stderr=as_json), logs, as_json)
