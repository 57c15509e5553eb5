"""The one way from a process to a placement: by its trace, by its log, and with every guard against either."""

from harness.checks.evidence import Process
from harness.checks.outcome import Outcome, failed, undecided
from harness.checks.placement.buffer_sizes import may_hide_host_kv_cache
from harness.checks.placement.expectations import judge_expectations
from harness.checks.placement.from_log import offload_from_log
from harness.checks.placement.from_trace import describe_host, differences, offload_from_trace
from harness.parsers import device_names
from harness.parsers.log_facts import LogFacts
from harness.parsers.wording import worded
from harness.schema.recipe import Expectations, Recipe
from harness.schema.results import Offload

NAME = "placement"
_NOT_IN_TRACE = "the run was traced, but its trace is damaged or does not show the model"
_IMITATED = "text in the model imitates log lines, and this log is not the JSON that --log-jsonl gives"


def check_placement(process: Process, expect: Expectations, backend: str | None) -> tuple[Offload, Outcome]:
    """Return where the weights are, and whether that was expected. A `backend` of None allows every backend."""
    offload = offload_of(process)
    if offload.placement == "unknown":
        return offload, undecided(NAME, offload.summary)
    if wrong_file := check_loaded_file(process):
        return offload, wrong_file.named(NAME)
    outcome = judge_expectations(offload, expect, backend, _advice_for(offload, process.log))
    if not outcome.failure and (disagreement := disagreement_of(process)):
        return offload, undecided(NAME, disagreement)
    wants_kv_cache = expect.offload == "full" and not expect.host_kv_cache
    if outcome.check.status == "pass" and wants_kv_cache and _kv_cache_is_unknown(process, offload):
        hint = f". {ask_for_more(process.log)}" if process.observation.log_format == "foreign" else ""
        return offload, undecided(NAME, f"the log does not show where the KV cache is{hint}")
    if outcome.check.status == "pass" and not (expect.offload or backend or offload.devices) and offload.layers.claimed:
        return offload, undecided(NAME, f"{offload.summary}. If that is meant, as with -dev none, add --expect none")
    return offload, outcome


def ask_for_more(facts: LogFacts) -> str:
    more = "Give the whole log of a run with {verbose}"
    if facts.no_gpu and not facts.load.is_real and all(map(device_names.is_host, facts.devices)):
        more = f"Line {facts.no_gpu.number} says that llama.cpp has no GPU. {{gpu_build}}"
    return worded(more, facts.program)


def offload_of(process: Process) -> Offload:
    """Return the trace's placement, with what only the log can add. Without a trace, return the log's."""
    logged = _from_log(process)
    if process.traced is None:
        return Offload(summary=_NOT_IN_TRACE) if process.observation.traced else logged
    traced = offload_from_trace(process.traced, logged.layers.total)
    if traced.placement == "unknown":
        return logged if process.log.load.is_real else traced
    # Only the log has the driver's own word that a device is a CPU.
    software = {device.name for device in logged.devices if device.software}
    added = {
        "summary": _summary(traced, logged),
        "layers": traced.layers.model_copy(update={"claimed": logged.layers.claimed}),
        "devices": tuple(d.model_copy(update={"software": d.software or d.name in software}) for d in traced.devices),
        "kv_cache": logged.kv_cache if traced.kv_cache == "unknown" else traced.kv_cache,
        "evidence": (*traced.evidence, *logged.evidence),
    }
    return traced.model_copy(update=added)


def _summary(traced: Offload, logged: Offload) -> str:
    """The log knows why, as with an override or a false claim."""
    if (traced.placement, traced.layers.placed) != (logged.placement, logged.layers.placed):
        return traced.summary
    host = f"; {describe_host(traced.host_tensors, traced.host_operations)}" if traced.host_tensors else ""
    return traced.summary if traced.placement == "full" else f"{logged.summary}{host}"


def disagreement_of(process: Process) -> str | None:
    """Return the first fact on which the trace and the log disagree."""
    if process.traced is None or process.observation.imitates_log:
        return None
    found = differences(process.traced, offload_from_trace(process.traced), process.log, _from_log(process))
    return next((f"the evidence disagrees: {each}" for each in found), None)


def _from_log(process: Process) -> Offload:
    seen = process.observation
    return Offload(summary=_IMITATED) if seen.imitates_log else offload_from_log(process.log, seen.table)


def expectations_of(recipe: Recipe) -> Expectations:
    """Return the recipe's expectations, with its backend's default offload filled in."""
    return recipe.expect.model_copy(update={"offload": recipe.expected_offload})


def check_loaded_file(process: Process) -> Outcome | None:
    """Return what speaks against the process having loaded the hashed model and nothing else, or None."""
    seen, load = process.observation, process.log.load
    if seen.model_path is None:
        return None
    if not seen.model_unchanged:
        return failed("model", "model-file", "the model changed after it was hashed", "Run again, and leave it alone.")
    if seen.imitates_log or load.path is None or load.start is None:
        return undecided("model", "the log does not say which file was loaded")
    places = "the arguments, the environment and /etc/llama.cpp/config.ini"
    if load.path != seen.model_path:
        summary = f"{seen.program} loaded {load.path}, not the model that was hashed"
        hint = f"Remove what selects another model from {places}."
        return failed("model", "model-file", summary, hint, [load.start.cite()])
    if load.foreign_tensors:
        summary = f"{seen.program} took tensors from a file that was not hashed"
        hint = f"Remove --shard or --ple from {places}."
        return failed("model", "model-file", summary, hint, [load.foreign_tensors.cite()])
    return None


def _kv_cache_is_unknown(process: Process, offload: Offload) -> bool:
    table = process.observation.table
    if table and table.has_kv_cache:
        return offload.kv_cache == "unknown"
    return may_hide_host_kv_cache(process.log.load)


def _advice_for(offload: Offload, facts: LogFacts) -> str:
    choose = {"none": _for_none, "partial": _for_partial}.get(offload.placement)
    return worded(choose(facts) if choose else "Expect `full`, or offload fewer layers ({layers}).", facts.program)


def _for_none(facts: LogFacts) -> str:
    names = (*facts.devices, *(name.removesuffix("_Host") for name in facts.pinned_buffers))
    shows_the_start = facts.load.start or facts.no_gpu
    if facts.program != "harness" and shows_the_start and all(map(device_names.is_host, names)):
        if facts.program != "llama.cpp" or facts.no_gpu:
            return "The log names no GPU, so the build has no GPU backend, or that backend found none. {gpu_build}."
        return "The log names no GPU. {no_devices}. Otherwise the build has no GPU backend. {gpu_build}."
    return "{no_devices}."


def _for_partial(facts: LogFacts) -> str:
    load = facts.load
    if load.overridden:
        return "Drop the tensor overrides ({overrides}), or expect `partial`."
    if load.claim and load.total and load.claim.value < load.total:
        return "Set {all_layers}. If that does not fit, use a smaller model or context, or expect `partial`."
    return (
        "Every layer was asked for, and some tensors stayed on the host. Drop any tensor overrides ({overrides}). "
        "Without those, the backend lacks a kernel for their type: use another quantization, such as Q8_0 or Q4_0."
    )
