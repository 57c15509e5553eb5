"""Each variant of the CPU backend and each backend that the binaries hold: was it run, and did it compute rightly?"""

import re
from collections.abc import Iterable, Iterator
from pathlib import PurePath

from harness.checks.evidence import RUN, Evidence, process_of
from harness.checks.outcome import Outcome, confirmed, unavailable, undecided
from harness.checks.placement.check import offload_of
from harness.features.arithmetic.checks import logits
from harness.parsers.device_names import is_gpu_backend
from harness.schema.observation import ComparedLogits, Observation
from harness.schema.record import VARIANT, Record

NAME = "variants"

_VARIANT = re.compile(r"libggml-cpu-([\w.-]+)\.so")


def library_of(variant: str) -> str:
    return f"libggml-cpu-{variant}.so"


def shipped(record: Record) -> list[str]:
    return _named(record.build.files if record.build else ())


def _named(paths: Iterable[str]) -> list[str]:
    return sorted(found[1] for path in paths if (found := _VARIANT.fullmatch(PurePath(path).name)))


def chosen(evidence: Evidence) -> list[str]:
    """Return the variant that llama.cpp chose for this CPU, which the check `arithmetic` covers."""
    names = _named((seen.loaded or ()) if (seen := evidence.read(RUN, Observation)) else ())
    return names if len(names) == 1 else []


def idle_backends(evidence: Evidence) -> list[str]:
    run, build = process_of(evidence, RUN), evidence.record.build
    files = (name for name in (build.files if build else ()) if is_gpu_backend(name) or name.startswith("libggml-rpc"))
    shipped_backends = {re.split(r"[-.]", name)[1] for name in files}
    return sorted(shipped_backends - {offload_of(run).backend}) if run and shipped_backends else []


def check_variants(evidence: Evidence) -> Iterator[Outcome]:
    if (compared := evidence.read(NAME, ComparedLogits)) is None:
        return
    for variant in shipped(evidence.record):
        if outcome := _check_variant(evidence, compared, variant):
            yield outcome.named(VARIANT + variant)
    for backend in idle_backends(evidence):
        yield unavailable(f"backend.{backend}", "no model was run on it")


def _check_variant(evidence: Evidence, compared: ComparedLogits, variant: str) -> Outcome | None:
    """Return None for a variant that was not tried because another had failed."""
    if variant in chosen(evidence):
        if (status := [each.check.status for each in logits.check_arithmetic(evidence)]) == ["confirmed"]:
            return confirmed(NAME, f"llama.cpp chose it for this CPU; see the check {logits.NAME}")
        return unavailable(NAME, f"the check {logits.NAME} is {' '.join(status)}")
    if not (cases := [each for each in compared.cases if each.variant == variant]):
        return None if variant in compared.not_reached else undecided(NAME, "it was not tried")
    if cases[0].method is None:
        return unavailable(NAME, cases[0].gap or "")
    if others := [each.library for each in cases if each.errors and each.library != library_of(variant)]:
        return unavailable(NAME, f"it could not be chosen: the process had {others[0] or 'an unknown CPU backend'}")
    return logits.judge_all(evidence, cases, logits.limits_of(evidence))
