"""A record's checks, derived again from the files beside it by the code that judges a live run."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from pydantic import TypeAdapter

from harness.analysis.ratio import judge_ratios, ratio_of
from harness.analysis.speed import NAME as BENCH
from harness.analysis.speed import judge_rows
from harness.checks import backend_ops, operations
from harness.checks.canary import canary_recipe, judge_canary
from harness.checks.libraries import judge_libraries
from harness.checks.outcome import Outcome, as_required, failed, undecided
from harness.checks.placement.from_log import judge_placement
from harness.checks.process import Judgement, judge_run, judge_where
from harness.checks.reference_speeds import judge_references
from harness.checks.server import score, template
from harness.checks.tokenizer import Compared
from harness.parsers.lines import Origin
from harness.parsers.llama_log import read_facts
from harness.parsers.scheduler_dump import last_graph
from harness.schema.observation import Observation, TensorTable
from harness.schema.offload import Offload
from harness.schema.recipe import CANARY, Recipe
from harness.schema.record import Record
from harness.system import logfile

_RUN = ("build", "run", "libraries", "model", "placement", "reply", "driver")
_SERVER = ("server.health", "server.identity", "server.placement", "server.template", "server.chat")
_BUILT_FROM = re.compile(rb"\bbuild:? \d+ \(([0-9a-f]{7,40})\) with ")
_HEAD_BYTES = 1 << 16


def checks_of_a_pass(record: Record) -> Iterator[str]:
    """Leaving a failed check out of a record must not make it a pass."""
    recipe, kind = record.recipe, record.kind
    yield from {"build": ["build"], "check-server": _SERVER, "compare": [BENCH, "compare"], "bisect": ["bisect"]}.get(
        kind, _RUN
    )
    if recipe is None or kind not in ("verify", "bench", "tune"):
        return
    server = recipe.server if kind == "verify" else None
    wanted = {
        CANARY: recipe.model.path != CANARY,
        "tokenizer": "tokenize.log" in record.files,
        "operations": recipe.witnesses.operations != "off",
        "arithmetic": recipe.witnesses.arithmetic != "off",
        "backend_ops": recipe.witnesses.backend_ops,
        BENCH: recipe.bench and kind != "tune",
        **dict.fromkeys((*_SERVER, "server.libraries"), server),
        "server.client": server and server.client,
        score.NAME: server and server.held_out,
    }
    yield from (name for name, needed in wanted.items() if needed)


class Evidence:
    """Its methods raise `OSError`, `ValueError` or `LookupError` where a file is missing or malformed."""

    def __init__(self, record: Record, folder: Path) -> None:
        self.record, self.folder = record, folder
        self.offload: Offload | None = None
        self.commit: str | None = None
        self._table: TensorTable | None = None
        self._log_format: Origin = "json"
        self._statuses = {check.name: check.status for check in record.checks}

    def outcomes(self) -> Iterator[Outcome]:
        recipe = self.record.recipe
        if recipe and ("run" in self._statuses or "run.observed.json" in self.record.files):
            yield from self._run(recipe)
            yield from self._witnesses(recipe)
            yield from self._own_server(recipe)
        for name in ("tokenizer", "server.tokenizer"):
            if self._statuses.get(name) == "pass":
                yield Compared.model_validate_json(self._read(f"{name}.observed.json")).judge(name)
        if template.OBSERVED in self.record.files or self._statuses.get(template.NAME) == "pass":
            yield template.judge_template(
                TypeAdapter(list[template.Sample]).validate_json(self._read(template.OBSERVED)), ""
            )
        if recipe and score.NAME in self._statuses:
            yield from self._score(recipe)
        if BENCH in self._statuses:
            yield from self._speeds()

    def _read(self, name: str) -> bytes:
        return self._path(name).read_bytes()

    def _path(self, name: str) -> Path:
        if name not in self.record.files:
            raise LookupError(f"{name} is not among the record's files")
        return self.folder / name

    def _trial(self, name: str, recipe: Recipe) -> tuple[Observation, Judgement]:
        seen = Observation.model_validate_json(self._read(f"{name}.observed.json"))
        facts = read_facts(logfile.from_file(self._path(f"{name}.log")), seen.log_format)
        return seen, judge_run(recipe, seen, facts, self.record.build.files if self.record.build else {})

    def _run(self, recipe: Recipe) -> Iterator[Outcome]:
        if "run.observed.json" not in self.record.files and self._statuses["run"] == "fail":
            return  # it did not start
        seen, judgement = self._trial("run", recipe)
        self.offload, self._table, self._log_format = judgement.offload, seen.table, seen.log_format
        with self._path("run.log").open("rb") as log:
            built = _BUILT_FROM.search(log.read(_HEAD_BYTES))
        self.commit = built[1].decode() if built else None
        yield from judgement.outcomes
        if "canary.observed.json" in self.record.files or self._statuses.get(CANARY) == "pass":
            yield judge_canary(self._trial(CANARY, canary_recipe(recipe))[1])

    def _witnesses(self, recipe: Recipe) -> Iterator[Outcome]:
        """One that crashed or was unavailable left no evidence that could turn it into a pass."""
        if self._statuses.get(operations.NAME) in ("confirmed", "contradicted"):
            graph = last_graph(logfile.from_file(self._path("operations.log")), self._log_format)
            yield operations.judge_operations(graph, recipe)
        if "arithmetic.observed.json" in self.record.files or self._statuses.get("arithmetic") == "confirmed":
            from harness.checks.arithmetic import (
                Distances,  # imports numpy
                judge_arithmetic,  # imports numpy
            )

            distances = Distances.model_validate_json(self._read("arithmetic.observed.json"))
            yield judge_arithmetic(distances, recipe.witnesses.tolerance)
        if recipe.witnesses.backend_ops and self.record.verdict == "pass":
            for name in (name for name in self.record.files if name.startswith("backend-ops-")):
                yield as_required(
                    backend_ops.judge_backend_ops(logfile.from_file(self._path(name)), 0, ""), "required", "output"
                )

    def _own_server(self, recipe: Recipe) -> Iterator[Outcome]:
        server, build = self.record.server, self.record.build
        if not (server and server.argv and build):
            return
        if self._statuses.get("server.placement") == "pass":
            yield judge_where(recipe, self._placement("server.log", server.argv)).named("server.placement")
        if "server.libraries" in self._statuses:
            loaded = TypeAdapter(dict[str, str] | None).validate_json(self._read("server.loaded.json"))
            yield judge_libraries(loaded, build.files, server.offload.backend).named("server.libraries")

    def _placement(self, log: str, argv: tuple[str, ...]) -> Offload:
        facts = read_facts(logfile.from_file(self._path(log)), "json" if "--log-jsonl" in argv else "text")
        return judge_placement(facts, self._table)

    def _score(self, recipe: Recipe) -> Iterator[Outcome]:
        settings, stated = recipe.server and recipe.server.held_out, self.record.server and self.record.server.held_out
        if self._statuses[score.NAME] == "fail":
            return
        if not (settings and stated):
            raise LookupError("the record has no held-out score")
        rows = [json.loads(line) for line in self._read(score.ANSWERS).splitlines()]
        answered = [row for row in rows if not row["error"]]
        match = score.MATCHES.get(settings.match)
        right = sum(match(row["reply"], row["answer"]) if match else row["right"] for row in answered)
        found = score.score_of(
            settings, "", "", total=max(stated.total, len(rows), 1), answered=len(answered), right=right
        )
        yield score.judge_score(found, True)

    def _speeds(self) -> Iterator[Outcome]:
        record = self.record
        rows = record.bench.rows if record.bench else ()
        outcome = judge_rows(rows)
        for row in (row for row in rows if row.tokens_per_second and self._table and "quantization" not in row.varied):
            found = self._placement(row.log, row.argv)
            if (found.placement, found.backend) != (row.offload.placement, row.offload.backend):
                outcome = failed(BENCH, "placement", f"{row.log} shows placement {found.placement}", "")
        if rows or self._statuses[BENCH] == "pass":
            yield outcome
        if comparison := record.comparison:
            tests = len(comparison.ratios) * comparison.looks
            ratios = [ratio_of(each, each.a, each.b, comparison.threshold, tests) for each in comparison.ratios]
            yield from [judge_ratios(ratios)] if ratios else [undecided("compare", "")] * (record.verdict == "pass")
        elif record.recipe and record.recipe.bench:
            yield from judge_references(record.recipe.bench.references, rows)
