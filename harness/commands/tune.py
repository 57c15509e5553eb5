"""The `tune` command: the best settings for this host, model and aim, within a budget of time."""

import math
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from harness.checks.outcome import first_failure
from harness.commands import pipeline
from harness.commands.bench import measuring, record_row, warn_about_unused
from harness.commands.compare import in_turn
from harness.errors import StageError, UsageError
from harness.features.artifacts.choose import subject_for
from harness.features.run.checks import check_run, vouched_splits
from harness.features.speed import tuning
from harness.features.speed.checks import BENCH, TUNE, failed_again
from harness.features.speed.checks.ratio import fewest_rounds, ratio_of, speeds_of
from harness.features.speed.checks.tests import speed_tests
from harness.features.speed.measure import SpeedRunner
from harness.features.speed.search import Point, Search, most_that_fit
from harness.llama_flags import KEPT_OUT, OF_THE_SERVICE
from harness.parsers.command_line import parted
from harness.parsers.llama_log import read_facts
from harness.processes.context import Context
from harness.processes.observe import tensor_table
from harness.processes.runner import run
from harness.programs.command_lines import serving_arguments
from harness.programs.llama_cli import ask_flags
from harness.reports import plots
from harness.schema.build import SERVER
from harness.schema.recipe import Recipe
from harness.schema.record import Record
from harness.schema.settings import Phase
from harness.schema.speed import Measured, Ratio, Row, SearchEnding, SpeedTest, Tuning
from harness.system import files
from harness.system.progress import Advance, Progress
from harness.verdicts.recorder import Recorder

RECIPE = "tuned.yaml"
_THRESHOLD = 0.02
_MOST_ROUNDS = 10


def tune(recipe: Recipe, logs: Path, progress: Progress, *, aim: Phase, budget: int) -> Record:
    assert recipe.bench
    if all(each.test != aim for each in speed_tests(recipe.bench)):
        raise UsageError(f"the recipe's bench.{aim} has no depth to measure", "Give it one, such as [0].")
    secrets, subject = pipeline.check_config_and_secrets(recipe), subject_for(recipe)
    recorder = pipeline.recorder_for("tune", recipe, subject, logs, progress, secrets=secrets)
    warn_about_unused(recorder, recipe.bench)
    programs = [SERVER, *pipeline.programs_to_measure(recipe.bench)]

    def work() -> None:
        with ExitStack() as held:
            if setup := pipeline.set_up(recorder, recipe, subject, held, programs):
                _tune(recorder, setup.context, aim, budget)

    return recorder.run(work)


def _tune(recorder: Recorder, context: Context, aim: Phase, budget: int) -> None:
    runner = SpeedRunner.of(context)
    if not (tests := [each for each in runner.tests if each.test == aim]):
        other = "decode" if aim == "prefill" else "prefill"
        raise UsageError(f"the workload is {context.workload}, which has no {aim} test", f"Tune it with --aim {other}.")
    # The line that is handed out must be one that the server accepts.
    ask_flags(
        SERVER, _serving_command(context), context.box, context.folder.path("serve.log"), context.recipe.run.timeout
    )
    # The settings must cope with the deepest context, or the most callers.
    work = max(tests, key=lambda each: (each.depth, each.callers))
    with measuring(recorder), recorder.progress.step(f"Tuning {work.label}") as advance:
        tuner = _Tuner(recorder, runner, work, time.monotonic(), budget, advance)
        if (found := tuner.run()) is None:
            return
    tuned = runner.recipe_with(found.settings)
    recorder.add(tuned)
    pipeline.run_steps(recorder, context.changed(recipe=tuned), pipeline.model_steps(tuned))
    if not recorder.judge().failure:
        _publish(recorder, context.changed(recipe=tuned), work, found)
        recorder.folder.write(TUNE, SearchEnding(ending="no winner" if tuner.best is None else "winner"))


@dataclass
class _Tuner:
    recorder: Recorder
    runner: SpeedRunner
    work: SpeedTest
    started: float
    budget: int
    advance: Advance
    trial_seconds: float = 0
    best: Point | None = None

    def run(self) -> Tuning | None:
        folder = self.recorder.folder
        base, defaults = self._layers()
        first = self._trial(self.runner.labelled(side="first"), defaults)
        class_ = first.failure and first.failure.class_
        if class_ == "timeout" and time.monotonic() >= self.started + self.budget:
            folder.write(TUNE, SearchEnding(ending="no time"))
            return None
        if first.verdict == "pass" or class_ in ("allocation", "timeout"):
            self.best = self._search(first, base)
        if self.best is None and first.verdict != "pass":
            folder.write(BENCH, Measured(rows=len(self.recorder.rows)))
            return None
        gain = self._confirm(defaults, self.best) if self.best and first.verdict == "pass" else None
        lost = (gain and gain.ratio < 1) or failed_again(self.recorder.rows, "tuned")
        settings = defaults if lost or self.best is None else self.best
        seconds = round(time.monotonic() - self.started, 1)
        return Tuning(settings=settings, gain=gain, findings=(), argv=(), seconds=seconds)

    def _search(self, first: Row, base: Point) -> Point | None:
        recipe, machine = self.runner.recipe_with(base), self.recorder.record.host
        on_device = recipe.expected_offload == "full"
        axes = tuning.axes_for(self.work, machine.physical_cores or 1, machine.usable_cores, on_device, recipe.run)
        reserve = min(2 * fewest_rounds() * 1.2 * self.trial_seconds, 0.6 * self.budget)
        search = Search(
            lambda point: self._trial(self.runner, point).tokens_per_second, lambda: self._has_time(reserve)
        )
        ranked = search.run(base | tuning.start_of(first, axes), axes)
        return next((point for point in ranked if not recipe.has_devices or self._fits(point)), None)

    def _layers(self) -> tuple[Point, Point]:
        """Return the most layers that fit, and the layers to compare with: the recipe's own if those fit."""
        recipe = self.runner.context.recipe
        if not recipe.has_devices:
            if recipe.run.args:
                self._fits({})  # a bad flag should not cost the whole budget
            return {}, {}
        total, asked = tensor_table(self.runner.context.model).blocks + 1, recipe.run.gpu_layers
        most = most_that_fit(total, lambda count: self._fits({"gpu_layers": str(count)}))
        if not most:
            summary = f"no layer fits on a device with a context of {recipe.run.context}"
            raise StageError("allocation", "bench", summary, "Use a smaller run.context, or a smaller model.")
        base = {"gpu_layers": "all" if most == total else str(most)}
        return base, {} if isinstance(asked, int) and asked <= most else base

    def _fits(self, point: Point) -> bool:
        """Whether these settings fit in memory. This asks llama-cli, as llama-bench's context is only its test's."""
        folder, recipe = self.recorder.folder, self.runner.recipe_with(point)
        name = f"fit-{len(list(folder.root.glob('fit-*.log'))) + 1:02}"
        run(self.runner.context.changed(recipe=recipe), name, retries=False)
        failure = first_failure(outcomes := check_run(folder, name, recipe))
        splits = max(self.runner.vouched_splits, vouched_splits(folder, outcomes, name))
        self.runner = replace(self.runner, vouched_splits=splits)
        if failure and failure.class_ != "allocation":
            raise StageError.from_failure(failure, failure.stage)
        return failure is None

    def _trial(self, runner: SpeedRunner, point: Point) -> Row:
        started = time.monotonic()
        # A last trial that is merely slow must not look like one that hangs.
        allowed = max(1, 3 * self.trial_seconds, self.started + self.budget - started)
        recipe = runner.context.recipe
        limited = runner.changed(recipe=recipe.with_run(timeout=min(recipe.run.timeout, math.ceil(allowed))))
        rows = limited.rows([self.work], point, 1 if self.work.test == "prefill" else 2)
        (row,) = (record_row(self.recorder, each) for each in rows)
        self.trial_seconds = self.trial_seconds or time.monotonic() - started
        self.advance(min(round(time.monotonic() - self.started), self.budget), self.budget)
        return row

    def _has_time(self, reserve: float) -> bool:
        return time.monotonic() + self.trial_seconds + reserve < self.started + self.budget

    def _confirm(self, defaults: Point, best: Point) -> Ratio | None:
        """Measure the gain in new rounds. The search's figures for its winner are too high, since they chose it."""
        runners = self.runner.labelled(side="defaults"), self.runner.labelled(side="tuned")
        gain = None
        for number in range(_MOST_ROUNDS):
            if not self._has_time(self.trial_seconds) or (gain and gain.change != "inconclusive"):
                break
            rows = [self._trial(each, defaults if each is runners[0] else best) for each in in_turn(runners, number)]
            if any(row.verdict != "pass" for row in rows):
                return None
            speeds = [speeds_of(self.recorder.rows, side) for side in ("defaults", "tuned")]
            gain = ratio_of(self.work, speeds[0], speeds[1], _THRESHOLD)
        return gain


def _publish(recorder: Recorder, context: Context, work: SpeedTest, found: Tuning) -> None:
    tuned, model, folder = context.recipe, context.model, context.folder
    rows, machine = recorder.rows, recorder.record.host
    own = [row for row in rows if row.tokens_per_second and found.settings.items() <= row.varied.items()]
    best = own[-1] if found.settings else rows[0]
    load = folder.parse("run.log", read_facts, context.flags.log_format).load
    findings = (
        *tuning.about_gain(found.gain),
        *tuning.about_trials(rows, best, machine.usable_cores),
        *tuning.about_devices(best, [gpu.name for gpu in machine.gpus]),
        *tuning.about_context(
            tuned.run.context,
            model.headers[0].number(f"{model.identity.architecture}.context_length"),
            (work.depth + work.tokens) * (work.callers or 1),
            sum(buffer.bytes for buffer in load.kv_cache.values()),
            model.identity.bytes,
        ),
    )
    argv = _serving_command(context)
    recorder.add(found.model_copy(update={"findings": findings, "argv": argv, "env": tuned.run.env}))
    _write_recipe(context)
    plots.of_trials(rows, found.settings, folder.path("tune.png"))


def _serving_command(context: Context) -> tuple[str, ...]:
    flags = context.flags_of(SERVER)
    recipe = context.recipe_to_start(flags, is_served=True)
    given = context.folder.record.recipe
    service = parted(given.server.command[1:], KEPT_OUT, OF_THE_SERVICE)[0] if given and given.server else ()
    return (*context.binaries.command(SERVER), *serving_arguments(recipe, context.model.path, flags), *service)


def _write_recipe(context: Context) -> None:
    tuned = context.recipe
    named = tuned.model_copy(update={"bench": None, "name": f"{tuned.name}-tuned"})
    data, record = named.model_dump(mode="json", exclude_defaults=True), context.folder.record
    if tuned.artifact and record.artifact:
        data["artifact"]["sha256"] = record.artifact.sha256
    if record.source is None:  # the pin and the build settings were not what ran
        data = {key: value for key, value in data.items() if key not in ("source", "build")}
    if (hidden := context.folder.hidden(data)) != data:
        context.progress.notice(f"Secrets are left out of {RECIPE}. Give them with --set, or in the environment.")
        data = tuning.without_hidden(hidden)
    files.write_text(context.folder.path(RECIPE), yaml.safe_dump(data, sort_keys=False, allow_unicode=True))
