"""A server's answers to a workload other than chat, and the files that it has beside its model."""

import math
from collections.abc import Iterator

from harness.checks.answers import judge_images, judge_results
from harness.checks.evidence import Evidence, recipe_of
from harness.checks.outcome import Outcome, failed, passed, undecided
from harness.checks.placement.expectations import holds_words
from harness.features.server.checks.embeddings import check_embeddings
from harness.schema.model import ExtraModel, Workload
from harness.schema.server import Served, ServedExtra, ServedExtras

EXTRAS = "server.extra_models"
CHECKED = (Workload.COMPLETION, Workload.EMBEDDING, Workload.RERANK, Workload.VISION)


def name_of(workload: Workload) -> str:
    return f"server.{workload}"


def check_workload(workload: Workload, evidence: Evidence) -> Iterator[Outcome]:
    if (seen := evidence.read(name := name_of(workload), Served)) is None:
        return
    if workload is Workload.VISION:
        yield judge_images(name, seen.answers.images)
    elif workload is Workload.EMBEDDING and evidence.record.evidence_format >= 6:
        yield from check_embeddings(name, seen, evidence)
    elif not workload.generates:
        yield judge_results(name, seen.answers.results, workload)
    elif not seen.reply:
        yield failed(name, "output", "the completion has no text", "Check run.prompt and model.workload.")
    elif (wanted := recipe_of(evidence).expect.reply) and not holds_words(seen.reply, wanted):
        yield failed(
            name, "output", f"the reply {seen.reply!r:.120} lacks {wanted!r}", "Check the prompt and expect.reply."
        )
    else:
        yield passed(name, f"it continued the prompt with {seen.reply!r:.80}")


def named_extras(evidence: Evidence) -> list[ExtraModel]:
    """Adapters have a check of their own."""
    return [each for each in evidence.record.extra_models if each.role != "adapter"]


def check_extras(evidence: Evidence) -> Iterator[Outcome]:
    if (seen := evidence.read(EXTRAS, ServedExtras)) is None:
        return
    named = named_extras(evidence)
    if seen.found is None:
        yield from (
            [undecided(EXTRAS, f"the server's process cannot be seen, so its {named[0].role} is not known")]
            if named
            else ()
        )
    elif named or seen.found:
        yield _judge_extras(seen.found, named, seen.has_download)


def _judge_extras(found: tuple[ServedExtra, ...], named: list[ExtraModel], has_download: bool) -> Outcome:
    if unread := [each for each in found if each.sha256 is None]:
        return undecided(EXTRAS, f"{unread[0].path} cannot be read, or has changed since the server started")
    for extra in named:
        if not any(_is_same(each, extra) for each in found):
            if has_download and extra.role != "control vector":
                return undecided(EXTRAS, f"the server downloaded its model, so its {extra.role} is not known")
            scale = "" if extra.scale is None else f" at scale {extra.scale:g}"
            summary = f"the server does not have the {extra.role} {extra.identity.filename}{scale}"
            return failed(EXTRAS, "model-file", summary, "Check the URL, and the server's arguments.")
    for each in found:
        if each.role == "control vector" and not any(_is_same(each, extra) for extra in named):
            summary = f"the server applies the control vector {each.path}, which the recipe does not name"
            return failed(EXTRAS, "model-file", summary, "Start it without, or name it in model.control_vectors.")
    return passed(EXTRAS, "; ".join(f"the {each.role} {each.path}, sha256 {each.sha256}" for each in found))


def _is_same(found: ServedExtra, extra: ExtraModel) -> bool:
    is_the_file = (found.role, found.sha256) == (extra.role, extra.identity.sha256)
    return is_the_file and math.isclose(found.scale or 0, extra.scale or 0, rel_tol=1e-5)
