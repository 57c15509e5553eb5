"""The parts of a record that follow from its evidence. The recorder stores them, and `audit` compares them."""

from typing import Any

from harness.checks.evidence import ROUTER, RUN, Evidence, process_of
from harness.checks.extra_models import with_offloads
from harness.checks.outcome import worst
from harness.checks.placement.check import offload_of
from harness.features.run.checks.reply import tokens_of
from harness.features.server.checks import adapters, client, draft, identity, score, soak
from harness.features.server.checks.process import counting_process, server_offload
from harness.features.speed import checks as speed
from harness.features.speed.checks.rows import judged_rows
from harness.features.upgrade.checks import changes_of
from harness.features.watch.checks import found_by_watch
from harness.schema.deployment import Router
from harness.schema.record import Record
from harness.schema.results import Offload
from harness.schema.server import Adapters, ClientRun, Identity, Server
from harness.schema.speed import Bench


def with_findings(evidence: Evidence) -> Record:
    record = evidence.record
    found: dict[str, Any] = {"offload": Offload(), "router": evidence.read(ROUTER, Router)}
    if process := process_of(evidence, RUN):
        seen = process.observation
        said = {"reply": seen.reply, "thinking": seen.thinking, "tokens": tokens_of(process)}
        found["offload"] = offload_of(process)
        timings = {} if record.recipe and record.recipe.run.emulate else process.log.timings
        found["run"] = record.run and record.run.model_copy(update={**said, "timings": timings})
    if record.server:
        found["server"] = _server(evidence, record.server)
        if record.kind == "check-server":
            found["offload"] = server_offload(evidence) or Offload()
    if record.extra_models:
        ran = process_of(evidence, RUN) if record.kind != "check-server" else counting_process(evidence)
        found["extra_models"] = with_offloads(record.extra_models, ran)
    if record.kind == "watch" and record.watch:
        found["watch"] = watch = found_by_watch(evidence, record.watch)
        first = watch.models[0] if watch.models else None
        found |= {"model": first and first.identity, "offload": first.offload if first else Offload()}
    if record.bench:
        found["bench"] = Bench(rows=judged_rows(evidence))
    if record.comparison:
        derived = {"ratios": speed.measured_ratios(evidence), "changes": changes_of(evidence)}
        found["comparison"] = record.comparison.model_copy(update=derived)
    return record.model_copy(update=found)


def _server(evidence: Evidence, server: Server) -> Server:
    shown, ran = evidence.read(identity.NAME, Identity), evidence.read(client.NAME, ClientRun)
    found: dict[str, Any] = {
        "build_info": shown and shown.build_info,
        "model_path": shown and shown.model_path,
        "is_model_unverified": bool(shown and shown.sha256 is None and evidence.record.model),
        "client": ran and ran.client,
        "held_out": score.score_so_far(evidence),
        "acceptance": draft.acceptance_of(evidence),
        "soak": soak.soak_of(evidence),
    }
    if offload := server_offload(evidence):
        found["offload"] = offload
    seen = evidence.read(adapters.NAME, Adapters)
    if seen and not worst(adapters.check_adapters(evidence)):
        found["adapters"] = seen.named
    return Server(url=server.url, argv=server.argv, pid=server.pid, **found)
