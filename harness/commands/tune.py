"""The best settings for this host, model and aim, within a budget of time."""

import math
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from harness.analysis import tuning
from harness.analysis.ratio import fewest_rounds, ratio_of
from harness.analysis.search import Point, Search, most_that_fit
from harness.analysis.speed import judge_rows, speed_tests
from harness.checks.outcome import first_failure, undecided
from harness.commands.bench import measuring, note_unused
from harness.commands.compare import in_turn, speeds_of
from harness.commands.pipeline import get_ready, prove
from harness.errors import StageError
from harness.parsers.llama_log import read_facts
from harness.programs.flags.command_lines import serving_arguments
from harness.records.recorder import Attempt
from harness.reports import plots
from harness.schema.bench_settings import Phase
from harness.schema.build import SERVER
from harness.schema.recipe import Recipe
from harness.schema.speed import Ratio, Row, SpeedTest, Tuning
from harness.steps.run_model import run_trial, tensor_table
from harness.steps.speed.measure import SpeedRunner
from harness.steps.speed.rows import rows_of
from harness.system import files, logfile
from harness.system.progress import Advance

RECIPE = "tuned.yaml"
_THRESHOLD = 0.02
_MOST_ROUNDS = 10


def tune(attempt: Attempt, bin_dir: Path | None, aim: Phase, budget: int) -> None:
    recipe = attempt.recipe
    assert recipe.bench
    # The deepest context, or the most callers, is what the settings must bear.
    work = max((each for each in speed_tests(recipe.bench) if each.test == aim), key=lambda w: (w.depth, w.callers))
    note_unused(attempt)
    with ExitStack() as held:
        ready = get_ready(attempt, bin_dir, held, [SERVER])
        if attempt.has_failed:
            return
        meter = SpeedRunner.of(attempt, recipe, ready)
        with measuring(attempt), attempt.step(f"Tuning {work.label}") as advance:
            tuner = _Tuner(meter, work, time.monotonic(), budget, advance)
            if (found := tuner.run()) is None:
                return
        tuned = meter.recipe_with(found.settings)
        attempt.note(recipe=tuned)
        prove(attempt, tuned, ready)
        if not attempt.has_failed:
            _publish(meter, tuned, work, found)
            attempt.add([tuning.judge_tuning(rows_of(attempt), found, tuner.best is not None)])


@dataclass
class _Tuner:
    meter: SpeedRunner
    work: SpeedTest
    started: float
    budget: int
    advance: Advance
    trial_seconds: float = 0
    best: Point | None = None

    def run(self) -> Tuning | None:
        attempt = self.meter.attempt
        base, defaults = self._layers()
        first = self._trial(self.meter.labelled(side="first"), defaults)
        class_ = first.failure and first.failure.class_
        if class_ == "timeout" and time.monotonic() >= self.started + self.budget:
            attempt.add([undecided(tuning.NAME, "the budget ended during the first trial: raise --budget")])
            return None
        if first.verdict == "pass" or class_ in ("allocation", "timeout"):
            self.best = self._search(first, base)
        if self.best is None and first.verdict != "pass":
            attempt.add([judge_rows([first])])
            return None
        gain = self._confirm(defaults, self.best) if self.best and first.verdict == "pass" else None
        lost = (gain and gain.ratio < 1) or tuning.failed_again(rows_of(attempt), "tuned")
        settings = defaults if lost or self.best is None else self.best
        seconds = round(time.monotonic() - self.started, 1)
        return Tuning(settings=settings, gain=gain, findings=(), argv=(), seconds=seconds)

    def _search(self, first: Row, base: Point) -> Point | None:
        recipe, machine = self.meter.recipe_with(base), self.meter.attempt.record.host
        on_device = recipe.expected_offload == "full"
        axes = tuning.axes_for(self.work, machine.physical_cores or 1, machine.usable_cores, on_device, recipe.run)
        reserve = min(2 * fewest_rounds() * 1.2 * self.trial_seconds, 0.6 * self.budget)
        search = Search(lambda point: self._trial(self.meter, point).tokens_per_second, lambda: self._has_time(reserve))
        ranked = search.run(base | tuning.start_of(first, axes), axes)
        return next((point for point in ranked if recipe.backend == "cpu" or self._fits(point)), None)

    def _layers(self) -> tuple[Point, Point]:
        """The most layers that fit, and the layers of the defaults: the recipe's own where those fit."""
        recipe = self.meter.recipe
        if recipe.backend == "cpu":
            if recipe.run.args:
                self._fits({})  # a bad flag should not cost the whole budget
            return {}, {}
        total, asked = tensor_table(self.meter.model).blocks + 1, recipe.run.gpu_layers
        most = most_that_fit(total, lambda count: self._fits({"gpu_layers": str(count)}))
        if not most:
            summary = f"no layer fits on a device with a context of {recipe.run.context}"
            raise StageError("allocation", "bench", summary, "Use a smaller run.context, or a smaller model.")
        base = {"gpu_layers": "all" if most == total else str(most)}
        return base, {} if isinstance(asked, int) and asked <= most else base

    def _fits(self, point: Point) -> bool:
        """llama-bench's context is only as large as its test, so this asks llama-cli."""
        meter = self.meter
        name = f"fit-{len(list(meter.attempt.folder.glob('fit-*.log'))) + 1:02}"
        failure = first_failure(run_trial(name, meter.recipe_with(point), meter.model, meter.ready.rig)[1].outcomes)
        if failure and failure.class_ != "allocation":
            raise StageError(failure.class_, failure.stage, failure.summary, failure.hint, failure.evidence)
        return failure is None

    def _trial(self, meter: SpeedRunner, point: Point) -> Row:
        started = time.monotonic()
        # A last trial that is merely slow must not look like one that hangs.
        allowed = max(1, 3 * self.trial_seconds, self.started + self.budget - started)
        timeout = min(meter.recipe.run.timeout, math.ceil(allowed))
        recipe = meter.recipe.model_copy(update={"run": meter.recipe.run.changed({"timeout": timeout})})
        row = replace(meter, recipe=recipe).row(self.work, point, 1 if self.work.test == "prefill" else 2)
        self.trial_seconds = self.trial_seconds or time.monotonic() - started
        self.advance(min(round(time.monotonic() - self.started), self.budget), self.budget)
        return row

    def _has_time(self, reserve: float) -> bool:
        return time.monotonic() + self.trial_seconds + reserve < self.started + self.budget

    def _confirm(self, defaults: Point, best: Point) -> Ratio | None:
        """Fresh rounds: the search's own figures for its winner are too high, since they chose it."""
        meters = self.meter.labelled(side="defaults"), self.meter.labelled(side="tuned")
        gain = None
        for number in range(_MOST_ROUNDS):
            if not self._has_time(self.trial_seconds) or (gain and gain.change != "inconclusive"):
                break
            rows = [self._trial(meter, defaults if meter is meters[0] else best) for meter in in_turn(meters, number)]
            if any(row.verdict != "pass" for row in rows):
                return None
            speeds = [speeds_of(rows_of(self.meter.attempt), side) for side in ("defaults", "tuned")]
            gain = ratio_of(self.work, speeds[0], speeds[1], _THRESHOLD)
        return gain


def _publish(meter: SpeedRunner, tuned: Recipe, work: SpeedTest, found: Tuning) -> None:
    attempt, rig, model = meter.attempt, meter.ready.rig, meter.model
    rows, machine = rows_of(attempt), attempt.record.host
    own = [row for row in rows if row.tokens_per_second and found.settings.items() <= row.varied.items()]
    best = own[-1] if found.settings else rows[0]
    load = read_facts(logfile.from_file(attempt.folder / "run.log"), rig.log_format).load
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
    argv = (str(rig.binaries.program(SERVER)), *serving_arguments(tuned, model.path, rig.flags_of(SERVER)))
    attempt.note(tuning=found.model_copy(update={"findings": findings, "argv": argv, "env": tuned.run.env}))
    _write_recipe(attempt, tuned)
    plots.of_trials(rows, found.settings, attempt.folder / "tune.png")


def _write_recipe(attempt: Attempt, tuned: Recipe) -> None:
    named = tuned.model_copy(update={"bench": None, "name": f"{tuned.name}-tuned"})
    data = named.model_dump(mode="json", exclude_defaults=True)
    if (hidden := attempt.hidden(data)) != data:
        attempt.notice(f"Secrets are left out of {RECIPE}. Give them with --set, or in the environment.")
        data = tuning.without_hidden(hidden)
    files.write_text(attempt.folder / RECIPE, yaml.safe_dump(data, sort_keys=False, allow_unicode=True))
