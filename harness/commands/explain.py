"""Someone else's log, judged by the same code as our own runs."""

from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

from harness.checks.evidence import RUN, Process
from harness.checks.outcome import verdict_of, worst
from harness.checks.placement.check import ask_for_more, offload_of
from harness.checks.process import ANY_PLACEMENT, Wanted, judge_process
from harness.errors import UsageError
from harness.parsers.build_failures import is_of_a_build
from harness.parsers.exports import why_unreadable
from harness.parsers.lines import Log
from harness.parsers.llama_log import read_facts
from harness.parsers.log_facts import LogFacts
from harness.parsers.router_log import ITSELF, is_of_a_router, owned_runs
from harness.schema.model import ENCODERS
from harness.schema.observation import Observation
from harness.schema.recipe import Expectations
from harness.schema.results import Explanation, Offload
from harness.system import logfile

_ONLY_A_BUILD = (
    "the log is of a build, and shows no error. Only a run shows placement: "
    "try the binaries with `llama-harness verify RECIPE --bin-dir DIR`"
)
_WORST_FIRST = ("fail", "inconclusive", "pass")
_MOST_MODELS = 100
_HEAD = 1 << 18
"""A build shows itself within this many characters."""


def explain_log(log: Log, expect: Expectations | None = None, backend: str | None = None) -> Explanation:
    """Without `expect`, any placement that the log shows is fine, a software device included."""
    start, log = _peek(log)
    if doubt := why_unreadable(start):
        return Explanation(offload=Offload(summary=doubt), failure=None, verdict="inconclusive", doubt=doubt)
    if is_of_a_router(start):
        return _explain_router(log, start, expect, backend)
    return _explain_one(read_facts(log), start, expect, backend)


def _explain_router(log: Log, start: str, expect: Expectations | None, backend: str | None) -> Explanation:
    with TemporaryDirectory(prefix="llama-harness-") as folder:
        parts = _split(log, Path(folder))
        facts = {owner: read_facts(Log(log.name, logfile.from_file(path).pieces)) for owner, path in parts.items()}
    found = {owner: _explain_one(each, start, expect, backend) for owner, each in facts.items()}
    own = found.pop(ITSELF, None)
    if not found and own:
        return own
    name = min(
        found, key=lambda name: (_WORST_FIRST.index(found[name].verdict), found[name].offload.placement == "full")
    )
    chosen = found[name]
    if failure := chosen.failure:
        chosen = chosen.model_copy(
            update={"failure": failure.model_copy(update={"summary": f"{name}: {failure.summary}"})}
        )
    elif own and own.failure:
        chosen = chosen.model_copy(update={"failure": own.failure, "verdict": "fail", "doubt": None})
    elif own and facts[ITSELF].failed_requests and chosen.verdict == "pass":
        name, chosen = "the router", chosen.model_copy(update={"verdict": "inconclusive", "doubt": own.doubt})
    return chosen.model_copy(update={"models": found, "doubt": chosen.doubt and f"{name}: {chosen.doubt}"})


def _split(log: Log, folder: Path) -> dict[str, Path]:
    """Write each owner's lines to a file, with empty lines for the others', so that each keeps its number."""
    with ExitStack() as held:
        files: dict[str, tuple[IO[bytes], int]] = {}
        number = 0
        for owner, run in owned_runs(log):
            if owner not in files:
                if len(files) > _MOST_MODELS:
                    raise UsageError(f"the log has over {_MOST_MODELS} models", "Explain a part of it.")
                files[owner] = held.enter_context((folder / str(len(files))).open("wb")), 0
            file, written = files[owner]
            file.write(b"\n" * (number - written) + run)
            number += run.count(b"\n")
            files[owner] = file, number
        return {owner: Path(file.name) for owner, (file, _) in files.items()}


def _explain_one(facts: LogFacts, start: str, expect: Expectations | None, backend: str | None) -> Explanation:
    process = Process(Observation(log_format="foreign"), facts)
    wanted = Wanted("log", expect or ANY_PLACEMENT, backend, uses_template=facts.load.shape.get("arch") not in ENCODERS)
    found, offload = judge_process(process, wanted), offload_of(process)
    # A warning names a cause, where the placement may be only its effect.
    against = worst([found[RUN], found.get("warnings"), *found.values()])
    if against is None:
        return Explanation(
            offload=offload, failure=None, verdict=verdict_of([*found.values()]), failed_tries=facts.failed_tries
        )
    if against.failure:
        return Explanation(offload=offload, failure=against.failure, verdict="fail")
    doubt = against.check.detail
    if offload.placement == "unknown":
        if against.check.name != RUN:
            is_build = not _shows_a_run(facts) and is_of_a_build(Log("", [start]))
            doubt = _ONLY_A_BUILD if is_build else f"{doubt}. {ask_for_more(facts)}"
        offload = offload.model_copy(update={"summary": doubt})
    return Explanation(offload=offload, failure=None, verdict="inconclusive", doubt=doubt)


def _peek(log: Log) -> tuple[str, Log]:
    """Return a log's start, and the whole log still unread."""
    pieces, start = iter(log.pieces), ""
    while len(start) < _HEAD and (piece := next(pieces, None)) is not None:
        start += piece
    return start[:_HEAD], Log(log.name, chain([start], pieces))


def _shows_a_run(facts: LogFacts) -> bool:
    load = facts.load
    return bool(load.start or load.claim or load.weights or facts.devices or facts.no_gpu or facts.ran)
