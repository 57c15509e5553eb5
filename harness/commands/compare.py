"""The `compare` command: whether B can take the place of A. Speeds are measured in turns on this host."""

import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from harness.checks.other_run import judge_other_run, outcome_of_run
from harness.commands import pipeline
from harness.commands.bench import measuring, record_row, warn_about_unused
from harness.commands.side import Side, verify_side
from harness.errors import UsageError
from harness.features.artifacts.choose import subject_for
from harness.features.speed.checks import BENCH, COMPARE, measured_ratios
from harness.features.speed.checks.ratio import fewest_rounds, needs_another_look, ratios_of
from harness.features.speed.checks.tests import differences, speed_tests
from harness.features.speed.measure import SpeedRunner
from harness.features.upgrade import checks as upgrade
from harness.features.upgrade.answers import ask_side
from harness.features.upgrade.options import without
from harness.features.upgrade.side import describe_side, label_of
from harness.llama_flags import LOAD_MODE
from harness.recipe.server_inputs import read_inputs
from harness.reports import csv_files, pages, plots
from harness.reports.text import duration
from harness.schema.build import BENCH as LLAMA_BENCH
from harness.schema.build import SERVER
from harness.schema.recipe import Part, Recipe, UpgradeSettings
from harness.schema.record import Record
from harness.schema.settings import Load
from harness.schema.speed import Comparison, Measured, Row
from harness.schema.upgrade import OF_A_SERVER, is_named
from harness.system import files, locks
from harness.system.progress import Progress
from harness.verdicts.recorder import Recorder

LOOKS = (10, 30, 100)
_OF_A_BUILD = ("option.", "compiler.")
_CERTAIN_LOOKS, _MOST_SECONDS = 2, 1200


@dataclass(frozen=True)
class CompareSettings:
    looks: tuple[int, ...] = LOOKS
    """The rounds after which it is judged. A later look is taken only while the result is inconclusive."""
    threshold: float = 0.05

    def check(self, recipe: Recipe) -> None:
        assert recipe.bench
        count = len(speed_tests(recipe.bench))
        if self.looks[-1] < (fewest := fewest_rounds(count * len(self.looks))):
            summary = f"{self.looks[-1]} rounds can never decide {count} speed tests"
            raise UsageError(summary, f"Give --rounds {fewest} or more, or measure fewer speed tests.")


def compare(recipes: Sequence[Recipe], logs: Path, progress: Progress, settings: CompareSettings) -> Record:
    """Compare B with A. A's `bench` section says what is measured on both sides, and B's `compare` section counts."""
    a, b = recipes
    assert a.bench
    asked = (b.compare or a.compare or UpgradeSettings()).model_copy(update={"against": None})
    if a.run.emulate:  # such a speed means nothing
        asked = asked.model_copy(
            update={"parts": tuple(part for part in asked.parts if part != "speed") or OF_A_SERVER}
        )
    if "speed" in asked.parts:
        settings.check(a)
    secrets = [pipeline.check_config_and_secrets(each, read_inputs(each).api_key) for each in recipes]
    subject, _ = map(subject_for, recipes)  # a mistake in either leaves no record
    stated = a.model_copy(update={"compare": asked})
    recorder = pipeline.recorder_for("compare", stated, subject, logs, progress, secrets=secrets[0] | secrets[1])
    if b.bench not in (None, a.bench):
        recorder.progress.notice("B is measured with the speed tests of A's bench section, not with its own.")
    warn_about_unused(recorder, a.bench)

    def work() -> None:
        with ExitStack() as held:
            sides = []
            for name, recipe in zip("AB", (a, b.model_copy(update={"bench": a.bench})), strict=True):
                sides.append(side := verify_side(recipe, asked.parts, logs, progress, held, is_new=name == "B"))
                if not side.context:
                    what = f"{name} fails" if side.record.failure else f"{name} could not be verified"
                    recorder.stop(judge_other_run(COMPARE, outcome_of_run(side.record), "").about(what))
                    break
            else:
                compare_sides(recorder, sides[0], sides[1], settings, asked.parts)
        for name, text in pages.of_comparison(recorder.so_far()).items():
            files.write_text(recorder.folder.path(name), text)

    return recorder.run(work)


def compare_sides(recorder: Recorder, a: Side, b: Side, settings: CompareSettings, parts: Sequence[Part]) -> None:
    labels, looks, threshold = (label_of(a.record), label_of(b.record)), len(settings.looks), settings.threshold
    recorder.add(
        Comparison(a=a.record.id, b=b.record.id, labels=labels, threshold=threshold, looks=looks, parts=tuple(parts))
    )
    if set(parts) - {"speed"}:
        _compare_servers(recorder, a, b, parts)
    if "speed" in parts:
        _compare_speeds(recorder, a, b, settings)
    found = recorder.so_far()
    assert recorder.record.comparison and found.comparison  # noqa: PT018
    for unused in (each.change for each in found.accepted if not is_named("speed", each.change)):
        if not any(is_named(each.name, unused) for each in found.comparison.changes):
            recorder.progress.notice(f"compare.accept names {unused}, which did not change.")
    recorder.add(recorder.record.comparison.model_copy(update={"bisect": _bisect_command(recorder, found, a, b)}))


def _compare_servers(recorder: Recorder, a: Side, b: Side, parts: Sequence[Part]) -> None:
    folder, sequence = recorder.folder, tuple[int, ...]()
    for name, side in ((upgrade.A, a), (upgrade.B, b)):
        assert side.context and side.prepared and side.record.model and a.record.model  # noqa: PT018
        answers, letter = None, name[0]
        if a.options and b.options:
            shares_tokens = side.record.model.tokenizer.vocab_size == a.record.model.tokenizer.vocab_size
            taken = without(side.context.recipe, side.options.rejected if side.options else ())
            context = side.context.changed(recipe=taken, folder=folder, progress=recorder.progress)
            with locks.share_host(recorder.progress), recorder.progress.step(f"Asking the server of {letter.upper()}"):
                answers = ask_side(context, side.prepared, letter, parts, sequence if shares_tokens else ())
            sequence = answers.sequence
        hidden = Recipe.model_validate(folder.hidden(side.recipe.model_dump(mode="json")))
        folder.write(name, describe_side(hidden, side.record, side.options, answers))


def _bisect_command(recorder: Recorder, found: Record, a: Side, b: Side) -> str | None:
    good, bad = (side.record.source and side.record.source.commit for side in (a, b))
    names = [each.name for each in (found.comparison.changes if found.comparison else ()) if each.blocks]
    names += ["speed"] if found.failure and found.failure.class_ == "performance" else []
    if not (good and bad and good != bad and names):
        return None
    span = ("--good", good, "--bad", bad, "--on", names[0])
    return shlex.join(["llama-harness", "bisect", str(recorder.folder.root), "--trust-record", *span])


def _compare_speeds(recorder: Recorder, a: Side, b: Side, settings: CompareSettings) -> None:
    folder, threshold, comparison = recorder.folder, settings.threshold, recorder.record.comparison
    assert comparison and a.context and b.context  # noqa: PT018
    # A server's image or archive often has no llama-bench.
    serves = all(each.binaries.has(SERVER) for each in (a.context, b.context))
    by_server = serves and not all(each.binaries.has(LLAMA_BENCH) for each in (a.context, b.context))
    runners = _runner(recorder, a, "A", by_server), _runner(recorder, b, "B", by_server)
    with measuring(recorder):
        started = time.monotonic()
        for look, (start, end) in enumerate(pairwise((0, *settings.looks))):
            if look >= _CERTAIN_LOOKS and (time.monotonic() - started) * end / start > _MOST_SECONDS:
                limit = duration(_MOST_SECONDS)
                recorder.progress.notice(f"{end} rounds would take over {limit}. --rounds asks for them.")
                break
            if not _measure_rounds(recorder, runners, range(start, end)):
                break
            if not needs_another_look(ratios_of(recorder.rows, threshold, comparison.looks)):
                break
    folder.write(BENCH, Measured(rows=len(recorder.rows)))
    if ratios := measured_ratios(folder):
        of_a, of_b = ([row for row in recorder.rows if row.varied["side"] == side] for side in "AB")
        differing = differences((_conditions(a, x), _conditions(b, y)) for x, y in zip(of_a, of_b, strict=True))
        # An artifact does not tell how it was built, and an option that one commit lacks is no choice of the user's.
        known = {key: pair for key, pair in differing.items() if None not in pair or not key.startswith(_OF_A_BUILD)}
        recorder.add(comparison.model_copy(update={"differences": known}))
        files.write_text(folder.path("compare.csv"), csv_files.of_ratios(ratios))
        plots.of_ratios(ratios, threshold, folder.path("compare.png"))


def _runner(recorder: Recorder, side: Side, name: str, by_server: bool) -> SpeedRunner:
    assert side.context
    recipe = side.context.recipe
    if recipe.server and recipe.server.command:  # older builds of llama-bench cannot lock memory
        recipe = without(recipe, ("--mlock", "--no-mmap", *LOAD_MODE.spellings.split()))
    if by_server and recipe.bench and not recipe.bench.server and side.context.workload.generates:
        recipe = recipe.model_copy(update={"bench": recipe.bench.model_copy(update={"server": Load(callers=(1,))})})
    runner = SpeedRunner.of(side.context.changed(recipe=recipe, folder=recorder.folder, progress=recorder.progress))
    return runner.vouched_by(side.context.folder).labelled(side=name)


def _measure_rounds(recorder: Recorder, runners: tuple[SpeedRunner, SpeedRunner], numbers: range) -> bool:
    """Measure these rounds, and return whether every process gave a speed."""
    bench = runners[0].context.recipe.bench
    assert bench
    plan = [(runner, test) for number in numbers for test in speed_tests(bench) for runner in in_turn(runners, number)]
    with recorder.progress.step(f"Comparing in rounds {numbers.start + 1} to {numbers.stop}") as advance:
        for done, (runner, test) in enumerate(plan, start=1):
            (row,) = (record_row(recorder, each) for each in runner.rows([test], {}, bench.repetitions))
            if row.verdict != "pass":
                return False
            advance(done, len(plan))
    return True


def in_turn(runners: tuple[SpeedRunner, SpeedRunner], number: int) -> Iterator[SpeedRunner]:
    """Alternate the order (A B, B A, A B), so that drift and warm caches favour neither side."""
    return reversed(runners) if number % 2 else iter(runners)


def _conditions(side: Side, row: Row) -> dict[str, str]:
    build = side.record.build
    assert build
    return {
        **row.conditions,
        "cpu features": " ".join(side.record.run.cpu_features if side.record.run else ()),
        "BLAS": "yes" if any("ggml-blas" in name for name in build.files) else "no",
        **{f"compiler.{name}": each.label for name, each in build.compilers.items() if each.label},
        **{f"option.{name}": value for name, value in build.options.items()},
    }
