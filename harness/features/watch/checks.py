"""The checks of a program that `watch` ran. Each model goes through the same checks as the model of a `verify`."""

import signal
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from harness.checks import trace as trace_check
from harness.checks.driver import judge_driver
from harness.checks.ending import judge_death
from harness.checks.evidence import Evidence, Process
from harness.checks.operations import judge_traced_operations
from harness.checks.outcome import Outcome, confirmed, failed_with, passed, undecided
from harness.checks.placement.check import check_placement, offload_of
from harness.checks.process import RUN
from harness.parsers.library_names import is_gpu_backend
from harness.parsers.lines import Log
from harness.parsers.llama_log import read_facts
from harness.parsers.trace import SUFFIX, Trace, TracedModel, read_trace
from harness.schema.observation import Observation
from harness.schema.recipe import Expectations
from harness.schema.results import Check, Failure
from harness.schema.watch import ExaminedLoad, Watch, WatchedModel, WatchObservation

NAME = "watch"

_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
_BY_ITS_LOG = "A program that has ggml linked into it, such as Ollama, needs its log: llama-harness explain LOG"
_NO_LOG = read_facts(Log("", []))


def check_watch(evidence: Evidence) -> Iterator[Outcome]:
    if (seen := evidence.read(NAME, WatchObservation)) is None:
        return
    trace = evidence.parse(f"{NAME}{SUFFIX}", read_trace)
    models = _that_count(trace)
    if models or _is_crash(seen.status):
        yield _judge_ending(seen)
    yield _judge_trace(seen, trace, models)
    outcomes = []
    for model in models:
        examined = seen.loads.get(model.id, ExaminedLoad())
        found = (*_judge_files(model, examined), *judge_load(model, examined, seen.expect, seen.backend))
        outcomes += [_about(model, each) if len(models) > 1 else each for each in found]
    yield from dict.fromkeys(outcomes)


def judge_load(model: TracedModel, examined: ExaminedLoad, expect: Expectations, backend: str | None) -> list[Outcome]:
    """Return the checks of where one model ran. `--enforce` asks this after each new graph."""
    process = _process(model)
    offload, placement = check_placement(process, expect, backend)
    if placement.failure and offload.placement == "none":
        placement = _with_missing_backend(placement.failure, examined)
    operations = judge_traced_operations(process, expect) if placement.check.status == "pass" else None
    return [placement, judge_driver(examined.driver, offload), *filter(None, [operations])]


def found_by_watch(evidence: Evidence, watch: Watch) -> Watch:
    """Return the record's part, with all in it that follows from the evidence."""
    if (seen := evidence.read(NAME, WatchObservation)) is None:
        return Watch(argv=watch.argv, env=watch.env)
    models: list[WatchedModel] = []
    libraries: dict[str, str] = {}
    for model in _that_count(evidence.parse(f"{NAME}{SUFFIX}", read_trace)):
        examined, offload = seen.loads.get(model.id, ExaminedLoad()), offload_of(_process(model))
        libraries |= examined.loaded or {}
        found = WatchedModel(path=model.path, identity=examined.identity, offload=offload, computed=bool(model.graphs))
        if _gist(found) not in map(_gist, models):
            models.append(found)
    stated = {name: getattr(seen, name) for name in ("expect", "backend", "status", "stopped_by")}
    return Watch(argv=watch.argv, env=watch.env, models=tuple(models), libraries=libraries, **stated)


def _gist(model: WatchedModel) -> object:
    return model.path, model.identity, model.offload.summary, model.offload.devices, model.offload.kv_cache


def _process(model: TracedModel) -> Process:
    seen = Observation(log_format="foreign", status=None, model_path=None, table=None, traced=True)
    return Process(seen, _NO_LOG, model)


def _that_count(trace: Trace) -> list[TracedModel]:
    """Leave out a load that computed nothing and was followed by another of its file: a dry run or a failed try."""
    last = {model.path: model for model in trace.models}
    return [model for model in trace.models if model.graphs or model is last[model.path]]


def _is_crash(status: int) -> bool:
    """A shell reports a signal as 128 plus its number."""
    return -status in _CRASHES or status - 128 in _CRASHES


def _judge_ending(seen: WatchObservation) -> Outcome:
    if seen.crash and not _is_crash(seen.status):
        return _death(f"a process of {seen.command} that had loaded a model", -seen.crash)
    if seen.stopped_by == "enforce":
        return passed(RUN, f"{seen.command} ran until --enforce stopped it")
    if seen.status == 0:
        return passed(RUN, f"{seen.command} ended with status 0")
    if seen.stopped_by and not _is_crash(seen.status):
        return passed(RUN, f"{seen.command} was stopped, and is judged on what it did until then")
    return _death(seen.command, seen.status)


def _death(program: str, status: int) -> Outcome:
    failure = judge_death(program, status, _NO_LOG, 0).failure
    assert failure
    is_explained = -status in (signal.SIGKILL, signal.SIGILL)
    return failed_with(RUN, failure if is_explained else failure.model_copy(update={"hint": "Read its last output."}))


def _judge_trace(seen: WatchObservation, trace: Trace, models: Sequence[TracedModel]) -> Outcome:
    name = trace_check.NAME
    if gap := seen.gap or trace.unusable or trace.damage:
        return undecided(name, gap if models else f"{gap}. Judge its log instead: llama-harness explain LOG")
    if trace.stray_graphs:
        return undecided(name, "ggml computed with weights that are from no GGUF that the tracer saw being loaded")
    if not models:
        ending = f" and ended with status {seen.status}" if seen.status and not seen.stopped_by else ""
        return undecided(name, f"{seen.command} loaded no model that the tracer could see{ending}. {_BY_ITS_LOG}")
    if seen.loads.keys() - trace.loads.keys():
        return undecided(name, "the trace lacks a model that the program reported")
    if not any(model.graphs for model in models):
        return undecided(name, f"{seen.command} loaded a model, but computed nothing with it")
    return confirmed(name, "it shows each model's tensors and each graph's operations")


def _judge_files(model: TracedModel, examined: ExaminedLoad) -> Iterator[Outcome]:
    if examined.identity:
        yield passed("model", "the file that was loaded is the hashed one")
    else:
        yield undecided("model", f"the model was not hashed: {examined.error or 'its process was not examined'}")
    if not examined.loaded:
        yield undecided("libraries", "the files that the program had loaded could not be listed")
    elif gone := [path for path, digest in examined.loaded.items() if digest == "deleted"]:
        yield undecided("libraries", f"{gone[0]} cannot be hashed: it was replaced after the program had loaded it")
    else:
        yield passed("libraries", f"the {len(examined.loaded)} llama.cpp files in the process are hashed")


def _with_missing_backend(failure: Failure, examined: ExaminedLoad) -> Outcome:
    """Say why no weights are on a device, as far as the process's libraries show it."""
    names = [PurePosixPath(path).name for path in examined.loaded or ()]
    if any(map(is_gpu_backend, names)) or not any(name.startswith("libggml-cpu") for name in names):
        cause = ""
        hint = "Look for `-dev none`, `-ngl 0` or n_gpu_layers=0, and see whether `--list-devices` shows the device."
    elif examined.unloaded_backends:
        cause = f"; no GPU backend is loaded, although the build has {', '.join(examined.unloaded_backends)}"
        hint = "Run `ldd` on that library: it does not load without its driver and toolkit."
    else:
        cause = "; this build of llama.cpp has no GPU backend"
        hint = "Install or build one that has. For llama-cpp-python, set CMAKE_ARGS, such as -DGGML_CUDA=on."
    return failed_with("placement", failure.model_copy(update={"summary": f"{failure.summary}{cause}", "hint": hint}))


def _about(model: TracedModel, outcome: Outcome) -> Outcome:
    """Name the model, where there are several."""
    name, check, failure = PurePosixPath(model.path).name or "a model in memory", outcome.check, outcome.failure
    return Outcome(
        Check(name=check.name, status=check.status, detail=f"{name}: {check.detail}"),
        failure and failure.model_copy(update={"summary": f"{name}: {failure.summary}"}),
    )
