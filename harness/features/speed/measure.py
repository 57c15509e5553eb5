"""Measure rows of speed, each in a process whose own log shows its placement."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from harness.checks.evidence import Evidence
from harness.checks.outcome import failure_of
from harness.errors import StageError, UsageError
from harness.features.run.checks import check_operations, vouched_splits
from harness.features.speed import with_llama_bench, with_server
from harness.features.speed.checks.rows import logged_speeds, row_name
from harness.features.speed.checks.tests import fitted_to, speed_tests, varied_recipe
from harness.features.speed.rows import TimedProcess, make_row, next_number
from harness.processes.context import Context
from harness.processes.notices import about_limits
from harness.processes.observe import has_experts, observation, tensor_table
from harness.processes.runner import answer
from harness.schema.model import Workload
from harness.schema.recipe import Recipe
from harness.schema.settings import DEFAULT_MICRO_BATCH
from harness.schema.speed import Row, SpeedTest, Usage
from harness.system import files, logfile

_TRIES = 5


@dataclass(frozen=True)
class SpeedRunner:
    """The caller holds `locks.reserve_host`, and records each row before it asks for the next."""

    context: Context
    vouched_splits: int = 0
    labels: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, context: Context) -> "SpeedRunner":
        """Turn the recipe's flags into settings where possible, so that a sweep can vary them."""
        assert context.recipe.bench
        prepared = with_server.prepared if context.recipe.bench.server else with_llama_bench.prepared
        recipe = _for_the_workload(context.changed(recipe=prepared(context)))
        return cls(context.changed(recipe=recipe)).vouched_by(context.folder)

    def vouched_by(self, evidence: Evidence) -> "SpeedRunner":
        """Return a runner whose rows may have the splits of a main run, if that run's operations were confirmed."""
        return replace(self, vouched_splits=vouched_splits(evidence, check_operations(evidence)))

    @property
    def tests(self) -> list[SpeedTest]:
        assert self.context.recipe.bench
        return speed_tests(self.context.recipe.bench)

    def labelled(self, **labels: str) -> "SpeedRunner":
        return replace(self, labels={**self.labels, **labels})

    def changed(self, **fields: object) -> "SpeedRunner":
        return replace(self, context=self.context.changed(**fields))

    def recipe_with(self, changes: Mapping[str, str]) -> Recipe:
        model = self.context.model
        return varied_recipe(self.context.recipe, changes, tensor_table(model).blocks + 1, has_experts(model))

    def rows(self, tests: Sequence[SpeedTest], changes: Mapping[str, str], repetitions: int) -> Iterator[Row]:
        recipe, left = self.recipe_with(changes), list(tests)
        context, varied = self.context.changed(recipe=recipe).with_env(recipe.run.env), {**self.labels, **changes}

        def upcoming() -> TimedProcess:
            return TimedProcess(context, varied, repetitions, self.vouched_splits, row_name(next_number(context)))

        try:
            for warning in about_limits(context, recipe.run):
                context.progress.notice(warning)
            if tests[0].test == "server":
                measured = with_server.rows(upcoming(), tests)
            else:
                # llama-bench never runs an encoder before its decoder, and aborts.
                timer = _from_completion if context.workload is Workload.ENCODER_DECODER else with_llama_bench.row
                measured = (timer(upcoming(), test) for test in tests)
            for row in measured:
                left.pop(0)
                yield row
        except StageError as error:
            if not left:
                raise
            run = upcoming()
            files.write_text(context.folder.path(f"{run.name}.log"), f"{error.summary}\n")
            seen = observation(context.model, "text")
            yield from (make_row(run, test, Usage(), seen, not_started=failure_of(error)) for test in left)


def _for_the_workload(context: Context) -> Recipe:
    recipe, model = context.recipe, context.model
    assert recipe.bench
    trained = model.headers[0].number(f"{model.identity.architecture}.context_length") or DEFAULT_MICRO_BATCH
    bench = fitted_to(recipe.bench, context.workload, min(trained, recipe.run.micro_batch or DEFAULT_MICRO_BATCH))
    if not speed_tests(bench):
        raise UsageError(f"the workload is {context.workload}, which decodes nothing", "Give bench.prefill a depth.")
    return recipe.model_copy(update={"bench": bench})


def _from_completion(run: TimedProcess, test: SpeedTest) -> Row:
    """Time a model with an encoder and a decoder, by the timings that llama-completion logs."""
    tokens, log = test.tokens + 1, run.context.folder.path(f"{run.name}.log")  # the last token is never decoded
    timed = run.context.with_run("--ignore-eos", "-n", str(tokens), tokens=tokens)
    # llama-completion can end before its log's thread has written the timings. It is then started again.
    for _ in range(_TRIES * run.repetitions):
        argv, seen = answer(timed, run.name)
        if seen.status != 0 or len(logged_speeds(logfile.from_file(log))) == run.repetitions:
            break
    found = {"cache_use": "each repetition is a process of its own", "output_policy": "greedy, and on past the end"}
    return make_row(replace(run, argv=argv, found=found), test, Usage(), seen)
