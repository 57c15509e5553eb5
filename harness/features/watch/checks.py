"""The checks of a program that `watch` ran. Each model goes through the same checks as the model of a `verify`."""

import signal
from collections.abc import Sequence
from pathlib import PurePosixPath

from harness.checks.evidence import RUN, TRACE, Evidence, Process
from harness.checks.outcome import Outcome, confirmed, failed_with
from harness.checks.placement.check import offload_of
from harness.checks.process import Wanted, judge_process
from harness.checks.scope import rows_of_a_process
from harness.parsers.device_names import is_gpu_backend
from harness.parsers.lines import Log
from harness.parsers.llama_log import read_facts
from harness.parsers.trace import SUFFIX, Trace, TracedModel, read_trace
from harness.schema.observation import ExaminedLoad, Observation, WatchObservation
from harness.schema.record import Watch, WatchedModel
from harness.schema.results import Failure

NAME = "watch"

_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
_STOPS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_BY_ITS_LOG = "A program that has ggml linked into it, such as Ollama, needs its log: llama-harness explain LOG"
_NO_LOG = read_facts(Log("", []))


def check_watch(evidence: Evidence) -> list[Outcome]:
    """The program's ending and its trace are those of each model, and are listed once."""
    if (seen := evidence.read(NAME, WatchObservation)) is None:
        return []
    trace = evidence.parse(f"{NAME}{SUFFIX}", read_trace)
    models, wanted = _that_count(trace), Wanted("watched", seen.expect, seen.backend)
    program = _program(seen, _why_incomplete(seen, trace, models))
    of_all = judge_process(program, wanted)
    outcomes = [of_all[RUN]] if models or _is_crash(seen.status) else []
    outcomes.append(of_all.get(TRACE) or confirmed(TRACE, "it shows each model's tensors and each graph's operations"))
    for model in models:
        name = PurePosixPath(model.path).name or "a model in memory"
        found = judge_load(model, seen.loads.get(model.id, ExaminedLoad()), wanted)
        outcomes += [each.about(name) if len(models) > 1 else each for each in found]
    return list(dict.fromkeys(outcomes))


def judge_load(model: TracedModel, examined: ExaminedLoad, wanted: Wanted) -> list[Outcome]:
    """Return the checks of one model. `--enforce` asks this after each new graph."""
    found = judge_process(process := _process(model, examined), wanted)
    if (failure := found["placement"].failure) and offload_of(process).placement == "none":
        found["placement"] = _with_missing_backend(failure, examined)
    return [each for name, each in found.items() if name not in (RUN, TRACE)]


def found_by_watch(evidence: Evidence, watch: Watch) -> Watch:
    """Return the record's part, with all in it that follows from the evidence."""
    if (seen := evidence.read(NAME, WatchObservation)) is None:
        return Watch(argv=watch.argv, env=watch.env)
    models: list[WatchedModel] = []
    libraries: dict[str, str] = {}
    for model in _that_count(evidence.parse(f"{NAME}{SUFFIX}", read_trace)):
        offload = offload_of(_process(model, examined := seen.loads.get(model.id, ExaminedLoad())))
        libraries |= examined.loaded or {}
        found = WatchedModel(path=model.path, identity=examined.identity, offload=offload, computed=bool(model.graphs))
        if _gist(found) not in map(_gist, models):
            models.append(found)
    stated = {name: getattr(seen, name) for name in ("expect", "backend", "status", "stopped_by")}
    return Watch(argv=watch.argv, env=watch.env, models=tuple(models), libraries=libraries, **stated)


def _gist(model: WatchedModel) -> object:
    return model.path, model.identity, model.offload.summary, model.offload.devices, model.offload.kv_cache


def _process(model: TracedModel, examined: ExaminedLoad) -> Process:
    seen = Observation(log_format="foreign", traced=True, loaded=examined.loaded, driver=examined.driver)
    why = f"the model was not hashed: {examined.error or 'its process was not examined'}"
    return Process(seen, _NO_LOG, model, missing={} if examined.identity else {"model": why})


def _program(seen: WatchObservation, gap: str | None) -> Process:
    """A program that was stopped has no status of its own, unless it crashed."""
    name, missing = seen.command, {TRACE: gap or "", RUN: seen.lost or ""}
    status: int | None = seen.status
    if seen.crash and not _is_crash(seen.status):
        name, status = f"a process of {name} that had loaded a model", -seen.crash
    elif seen.stopped_by == "enforce" or (seen.stopped_by and seen.status and not _is_crash(seen.status)):
        status = None
    elif _is_one_of(seen.status, _STOPS):
        status, missing[RUN] = (
            None,
            f"{name} ended with status {seen.status}, as after a signal that `watch` did not get",
        )
    how = (
        "ran until --enforce stopped it"
        if seen.stopped_by == "enforce"
        else f"was stopped (status {seen.status}), and is judged on what it did until then"
    )
    return Process(Observation(program=name, log_format="foreign", status=status), _NO_LOG, missing=missing, state=how)


def _that_count(trace: Trace) -> list[TracedModel]:
    """Leave out a load that computed nothing and was followed by another of its file: a dry run or a failed try."""
    last = {model.path: model for model in trace.models}
    return [model for model in trace.models if model.graphs or model is last[model.path]]


def _is_crash(status: int) -> bool:
    return _is_one_of(status, _CRASHES)


def _is_one_of(status: int, signals: Sequence[int]) -> bool:
    """A shell reports a signal as 128 plus its number."""
    return -status in signals or status - 128 in signals


def _why_incomplete(seen: WatchObservation, trace: Trace, models: Sequence[TracedModel]) -> str | None:
    if gap := seen.gap or trace.unusable or trace.damage:
        return gap if models else f"{gap}. Judge its log instead: llama-harness explain LOG"
    if trace.stray_graphs:
        return "ggml computed with weights that are from no GGUF that the tracer saw being loaded"
    if not models:
        ending = f" and ended with status {seen.status}" if seen.status and not seen.stopped_by else ""
        return f"{seen.command} loaded no model that the tracer could see{ending}. {_BY_ITS_LOG}"
    if seen.loads.keys() - trace.loads.keys():
        return "the trace lacks a model that the program reported"
    if not any(model.graphs for model in models):
        return f"{seen.command} loaded a model, but computed nothing with it"
    return None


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


ROWS = tuple(rows_of_a_process(check_watch, lambda scope: scope.kind == NAME).values())
