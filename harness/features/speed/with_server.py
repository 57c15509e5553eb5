"""Rows from llama-server, one for each number of callers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from harness.checks.evidence import process_from
from harness.features.speed import load_generator
from harness.features.speed.checks.rows import NAME, judge_timed
from harness.features.speed.rows import TimedProcess, make_row, without_secrets
from harness.llama_flags import has_effect
from harness.parsers.server_answers import RequestError
from harness.processes.context import Context
from harness.processes.server import LiveServer, serve
from harness.programs.flags import Flags, flags_to_settings
from harness.schema.build import SERVER
from harness.schema.recipe import Recipe
from harness.schema.settings import ServerSettings
from harness.schema.speed import Row, SpeedTest, Usage
from harness.system import logfile
from harness.system.progress import Progress

_CONTEXT_STEP = 256  # llama.cpp pads each slot's context to this


def prepared(context: Context) -> Recipe:
    return _with_room(_flags_as_settings(context.recipe, context.flags_of(SERVER)), context.progress)


def _flags_as_settings(recipe: Recipe, flags: Flags) -> Recipe:
    """Turn flags into settings. Other flags stay in their own section, since llama-cli would refuse the server's."""
    run, server = flags_to_settings(recipe.run, flags), recipe.server
    if server:
        both = flags_to_settings(run.changed({"args": server.args}), flags)
        run, server = both.changed({"args": run.args}), server.model_copy(update={"args": both.args})
    return recipe.model_copy(update={"run": run, "server": server})


def _with_room(recipe: Recipe, progress: Progress) -> Recipe:
    """Return the recipe with a slot for each caller, and a context that holds their requests."""
    assert recipe.bench
    assert recipe.bench.server
    load = recipe.bench.server
    run = recipe.run.changed({"slots": recipe.run.slots or max(load.callers)})
    slots = max(run.changed({"slots": each}).slots or 1 for each in (run.slots, *recipe.bench.sweep.get("slots", ())))
    needed = slots * ((load.prompt_tokens + load.tokens) // _CONTEXT_STEP + 1) * _CONTEXT_STEP
    if needed > run.context:
        progress.notice(f"The context is raised to {needed}, to give {slots} slots room for their requests.")
    return recipe.model_copy(update={"run": run.changed({"context": max(needed, run.context)})})


def rows(run: TimedProcess, tests: Sequence[SpeedTest]) -> Iterator[Row]:
    context = run.context.changed(recipe=_with_metrics(run.context.recipe, run.context.flags_of(SERVER)))
    with serve(context, run.name) as live:
        start: dict[str, Any] = {}
        try:
            live.await_health()
            live.examine()
        except RequestError as error:
            start["failed_request"] = live.failed_request(NAME, error)
        found = {
            **load_generator.conditions(logfile.from_file(live.running.log)),
            "cache_use": "the prompt cache is off",
            "seed": context.recipe.run.seed,
            "output_policy": "greedy, and on past the end of the text",
        }
        run = _without_overridden_variables(replace(run, context=context, argv=live.argv, found=found))
        seen = run.observed(tests[0], live.seen, **start)
        is_sound = (
            judge_timed(context.folder, process_from(context.folder, run.name, seen), seen).check.status == "pass"
        )
        for number, test in enumerate(tests, start=1):
            usage, timed = _time_callers(run, live, test) if is_sound else (Usage(), start)
            if number == len(tests):
                live.stop()
            yield make_row(run, test, usage, live.seen, **timed)


def _with_metrics(recipe: Recipe, flags: Flags) -> Recipe:
    """Return the recipe with `--metrics` on, the prompt cache off and any API key flags removed."""
    groups = flags.grouped((*recipe.run.args, *(recipe.server.args if recipe.server else ())))
    args = [word for flag, values in groups for word in (flag, *values)[2 * has_effect(flag, "secret") :]]
    own = ServerSettings(args=("--metrics", *(("--cache-ram", "0") if "--cache-ram" in flags else ())))
    return recipe.model_copy(update={"run": recipe.run.changed({"args": args}), "server": own})


def _without_overridden_variables(run: TimedProcess) -> TimedProcess:
    """Move variables to `not_applied` if their flag is given too, because llama-server then ignores them."""
    context = run.context
    flags, settings = context.flags_of(SERVER), context.recipe.run
    ignored = [name for name in settings.env if any(flags.mentions(word, f"(env: {name})") for word in run.argv)]
    for name in ignored:
        context.progress.notice(f"{name} has no effect: {SERVER} is given its flag. Use the setting.")
    kept = settings.model_copy(update={"env": {k: v for k, v in settings.env.items() if k not in ignored}})
    words = [f"env.{name}={without_secrets(context, settings).env[name]}" for name in ignored]
    return replace(run, applied=kept, not_applied=words)


def _time_callers(run: TimedProcess, live: LiveServer, test: SpeedTest) -> tuple[Usage, dict[str, Any]]:
    try:
        live.running.check_alive()
        with run.monitor() as monitor:
            monitor.follow((live.running.process() or live.running.child).pid)
            rounds = load_generator.rounds(live.endpoint, test, run.repetitions, run.context.recipe.run.seed)
    except RequestError as error:
        return Usage(), {"failed_request": live.failed_request(NAME, error)}
    return monitor.usage, {"rounds": rounds}
