"""Rows of speed, each from a run whose own log shows its placement."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from harness.analysis.speed import NAME, varied_recipe
from harness.checks.outcome import failed
from harness.commands.pipeline import Ready, warnings_for
from harness.errors import StageError
from harness.models.gguf_file import Model
from harness.records.recorder import Attempt
from harness.schema.recipe import Recipe
from harness.schema.speed import Row, SpeedTest, Usage
from harness.steps.run_model import has_experts, tensor_table
from harness.steps.speed import with_llama_bench, with_server
from harness.steps.speed.rows import Ledger


@dataclass(frozen=True)
class SpeedRunner:
    """The caller holds `quiet.reserve_host`. Each row goes into the attempt's record at once."""

    attempt: Attempt
    recipe: Recipe
    model: Model
    ready: Ready
    labels: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, attempt: Attempt, recipe: Recipe, ready: Ready) -> "SpeedRunner":
        """In the meter's recipe, flags have become settings where they can, so that a sweep can vary them."""
        assert recipe.bench
        prepared = with_server.prepared if recipe.bench.server else with_llama_bench.prepared
        return cls(attempt, prepared(attempt, recipe, ready.rig), ready.model, ready)

    def labelled(self, **labels: str) -> "SpeedRunner":
        return replace(self, labels={**self.labels, **labels})

    def recipe_with(self, changes: Mapping[str, str]) -> Recipe:
        return varied_recipe(self.recipe, changes, tensor_table(self.model).blocks + 1, has_experts(self.model))

    def rows(self, works: Sequence[SpeedTest], changes: Mapping[str, str], repetitions: int) -> Iterator[Row]:
        recipe, ledger, left = self.recipe_with(changes), Ledger(self.attempt, self.model), list(works)
        next_run = partial(ledger.next_run, recipe, self.ready.rig.with_env(recipe.run.env), {**self.labels, **changes})
        try:
            for warning in warnings_for(recipe.run, self.ready):
                self.attempt.notice(warning)
            if works[0].test == "server":
                measured = with_server.rows(ledger, next_run(), works, repetitions)
            else:
                measured = (with_llama_bench.row(ledger, next_run(), work, repetitions) for work in works)
            for row in measured:
                left.pop(0)
                yield row
        except StageError as error:
            if not left:
                raise
            run = next_run()
            with run.log.open("a") as log:
                print(error.summary, file=log)
            outcome = failed(NAME, error.class_, error.summary, error.hint, error.evidence)
            yield from (ledger.keep(run, work, outcome, Usage()) for work in left)

    def row(self, work: SpeedTest, changes: Mapping[str, str], repetitions: int) -> Row:
        (row,) = self.rows([work], changes, repetitions)
        return row
