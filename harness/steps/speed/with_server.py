"""Rows from llama-server, one for each number of callers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from harness.analysis.speed import percentiles
from harness.checks.process import judge_where
from harness.programs import load_generator
from harness.programs.endpoint import RequestError
from harness.programs.flags.help import Flags
from harness.programs.flags.to_settings import flags_to_settings
from harness.records.recorder import Attempt
from harness.schema.build import SERVER
from harness.schema.offload import Offload
from harness.schema.recipe import Recipe
from harness.schema.server_settings import ServerSettings
from harness.schema.speed import Row, SpeedTest, Usage
from harness.steps.run_model import Rig
from harness.steps.server.start import LiveServer, live_server
from harness.steps.speed.rows import Ledger, TimedProcess, without_secrets
from harness.system import logfile

_CONTEXT_STEP = 256  # llama.cpp pads each slot's context to this
_KEY_FLAGS = ("--api-key", "--api-key-file")


def prepared(attempt: Attempt, recipe: Recipe, rig: Rig) -> Recipe:
    return _with_room(attempt, _absorbed(recipe, rig.flags_of(SERVER)))


def _absorbed(recipe: Recipe, flags: Flags) -> Recipe:
    """What is left of each section's args stays there, since llama-cli would refuse the server's."""
    run, server = flags_to_settings(recipe.run, flags), recipe.server
    if server:
        both = flags_to_settings(run.changed({"args": server.args}), flags)
        run, server = both.changed({"args": run.args}), server.model_copy(update={"args": both.args})
    return recipe.model_copy(update={"run": run, "server": server})


def _with_room(attempt: Attempt, recipe: Recipe) -> Recipe:
    """A slot for each caller, and a context that holds their requests."""
    assert recipe.bench
    assert recipe.bench.server
    load = recipe.bench.server
    run = recipe.run.changed({"slots": recipe.run.slots or max(load.callers)})
    slots = max(run.changed({"slots": each}).slots or 1 for each in (run.slots, *recipe.bench.sweep.get("slots", ())))
    needed = slots * ((load.prompt_tokens + load.tokens) // _CONTEXT_STEP + 1) * _CONTEXT_STEP
    if needed > run.context:
        attempt.notice(f"The context is raised to {needed}, to give {slots} slots room for their requests.")
    return recipe.model_copy(update={"run": run.changed({"context": max(needed, run.context)})})


def rows(ledger: Ledger, run: TimedProcess, works: Sequence[SpeedTest], repetitions: int) -> Iterator[Row]:
    rig, flags = run.rig, run.rig.flags_of(SERVER)
    recipe = _with_metrics(run.recipe, flags)
    with live_server(recipe, ledger.model, rig, run.log, rig.box.env.get("LLAMA_API_KEY")) as live:
        try:
            live.healthy()
            offload = ledger.placement(live.facts_of_the_load(), is_text="--log-jsonl" not in flags)
            outcome = judge_where(recipe, offload)
        except RequestError as error:
            offload, outcome = Offload(), live.explain(error)
        found = {
            **load_generator.conditions(logfile.from_file(live.running.log)),
            "cache_use": "the prompt cache is off",
            "seed": recipe.run.seed,
            "output_policy": "greedy, and on past the end of the text",
        }
        run = replace(run, recipe=recipe, argv=live.argv, offload=offload, found=found)
        run, sound = _without_beaten_variables(ledger.attempt, run), outcome.check.status == "pass"
        for work in works:
            yield _called(ledger, run, live, work, repetitions) if sound else ledger.keep(run, work, outcome, Usage())


def _with_metrics(recipe: Recipe, flags: Flags) -> Recipe:
    """And with neither a prompt cache nor a key."""
    groups = flags.grouped((*recipe.run.args, *(recipe.server.args if recipe.server else ())))
    args = [word for flag, values in groups for word in (flag, *values)[2 * (flag in _KEY_FLAGS) :]]
    own = ServerSettings(args=("--metrics", *(("--cache-ram", "0") if "--cache-ram" in flags else ())))
    return recipe.model_copy(update={"run": recipe.run.changed({"args": args}), "server": own})


def _without_beaten_variables(attempt: Attempt, run: TimedProcess) -> TimedProcess:
    """llama-server reads a flag's variable only if the flag is not given."""
    flags, settings = run.rig.flags_of(SERVER), run.recipe.run
    beaten = [name for name in settings.env if any(flags.mentions(word, f"(env: {name})") for word in run.argv)]
    for name in beaten:
        attempt.notice(f"{name} has no effect: {SERVER} is given its flag. Use the setting.")
    kept = settings.model_copy(update={"env": {k: v for k, v in settings.env.items() if k not in beaten}})
    words = [f"env.{name}={without_secrets(attempt, settings).env[name]}" for name in beaten]
    return replace(run, recipe=run.recipe.model_copy(update={"run": kept}), not_applied=words)


def _called(ledger: Ledger, run: TimedProcess, live: LiveServer, work: SpeedTest, repetitions: int) -> Row:
    try:
        live.still_runs()
        with run.monitor() as monitor:
            monitor.follow(live.running.child.pid)
            rounds = load_generator.rounds(live.endpoint, work, repetitions, run.recipe.run.seed)
    except RequestError as error:
        return ledger.keep(run, work, live.explain(error), Usage())
    seconds = [max(each.done for each in timed) - min(each.sent for each in timed) for timed in rounds]
    requests = [each for timed in rounds for each in timed]
    return ledger.keep(
        run,
        work,
        judge_where(run.recipe, run.offload),
        monitor.usage,
        [len(rounds[0]) * work.tokens / each for each in seconds],
        first_token_ms=percentiles([1000 * (each.first_token - each.sent) for each in requests]),
        latency_ms=percentiles([1000 * (each.done - each.sent) for each in requests]),
    )
