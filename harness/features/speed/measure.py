"""Measure rows of speed, each in a process whose own log shows its placement."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from harness.errors import StageError, UsageError
from harness.features.speed import with_completion, with_llama_bench, with_server
from harness.features.speed.checks.tests import fitted_to, speed_tests, varied_recipe
from harness.features.speed.rows import TimedProcess, make_row
from harness.processes.context import Context
from harness.processes.runner import about_model, has_experts, tensor_table
from harness.schema.recipe import Recipe
from harness.schema.speed import Row, SpeedTest, Usage
from harness.schema.workload import Workload
from harness.steps import warnings
from harness.system import files
from harness.verdicts.recorder import failure_of

_MICRO_BATCH = 512


@dataclass(frozen=True)
class SpeedRunner:
    """The caller holds `locks.reserve_host`, and records each row before it asks for the next."""

    context: Context
    labels: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, context: Context) -> "SpeedRunner":
        """Turn the recipe's flags into settings where possible, so that a sweep can vary them."""
        assert context.recipe.bench
        prepared = with_server.prepared if context.recipe.bench.server else with_llama_bench.prepared
        return cls(context.changed(recipe=_for_the_workload(context.changed(recipe=prepared(context)))))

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
        try:
            for warning in warnings.about_limits(context, recipe.run):
                context.progress.notice(warning)
            if tests[0].test == "server":
                measured = with_server.rows(TimedProcess.next(context, varied, repetitions), tests)
            else:
                # llama-bench never runs an encoder before its decoder, and aborts.
                timer = with_completion if context.workload is Workload.ENCODER_DECODER else with_llama_bench
                measured = (timer.row(TimedProcess.next(context, varied, repetitions), t) for t in tests)
            for row in measured:
                left.pop(0)
                yield row
        except StageError as error:
            if not left:
                raise
            run = TimedProcess.next(context, varied, repetitions)
            files.write_text(context.folder.path(run.log), f"{error.summary}\n")
            observed = {"status": None, "not_started": failure_of(error), **about_model(context.model, "text")}
            yield from (make_row(run, test, Usage(), **observed) for test in left)


def _for_the_workload(context: Context) -> Recipe:
    recipe, model = context.recipe, context.model
    assert recipe.bench
    trained = model.headers[0].number(f"{model.identity.architecture}.context_length") or _MICRO_BATCH
    bench = fitted_to(recipe.bench, context.workload, min(trained, recipe.run.micro_batch or _MICRO_BATCH))
    if not speed_tests(bench):
        raise UsageError(f"the workload is {context.workload}, which decodes nothing", "Give bench.prefill a depth.")
    return recipe.model_copy(update={"bench": bench})
