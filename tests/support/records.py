"""Real records, captured with their evidence, and ways to vary them."""

import json
import os
import shutil
import tarfile
from datetime import UTC, datetime, timedelta
from itertools import count

from harness.records.fingerprint import fingerprint_of
from harness.records.store import folder_name, judge_hash, seal_of
from harness.redaction import Secrets
from harness.schema.printed import Audit
from harness.system import files
from tests.support.command import FIXTURES, TAR_FILTER


def captured(name, logs, *, hours_ago=1, change=lambda data: None, complete=True):
    """A copy of the run `cpu`, `software` or `fallback`, as this harness would have written it at that time."""
    with tarfile.open(FIXTURES / "format1/runs.tar.xz") as archive:
        archive.extractall(logs / "unpacked", [each for each in archive if each.name.startswith(name)], **TAR_FILTER)
    data, started = read(logs / "unpacked" / name), datetime.now(UTC) - timedelta(hours=hours_ago)
    number = len(list(logs.iterdir()))
    folder = (logs / "unpacked" / name).rename(logs / f"{folder_name(data['recipe']['name'], started)}-{number:06}")
    shutil.rmtree(logs / "unpacked")
    data |= {"id": folder.name, "started": started.isoformat(), "finished": started.isoformat(), "judge": judge_hash()}
    if data["recipe"]["backend"] == "cpu":
        data["recipe"]["witnesses"]["arithmetic"] = "generated"
    if data["verdict"] == "pass" and complete:
        _add_later_checks(folder, data)
    change(data)
    write(folder, data)
    return folder


def _add_later_checks(folder, data):
    """The gate wants every check of today. The canary's first run stands for its second, and no logits were got."""
    first, name = "canary" if "canary.log" in data["files"] else "run", "canary.no_flash_attention"
    added = {f"{name}.{end}": (folder / f"{first}.{end}").read_text() for end in ("log", "observed.json")}
    data["checks"].append({"name": name, "status": "pass", "detail": ""})
    if first == "canary":
        added["weights.observed.json"] = json.dumps({"files": []})
        data["checks"].append({"name": "weights", "status": "pass", "detail": ""})
    if data["server"]:
        added["server.adapters.observed.json"] = json.dumps({"loaded": [], "named": {}})
        added["parser.observed.json"] = json.dumps({"why_none": "it was not tried"})
        data["checks"].append({"name": "server.parser", "status": "unavailable", "detail": ""})
        for name in ("streaming", "json_schema", "tools", "prompt_cache", "cancelling", "draft"):
            added[f"server.{name}.gap.observed.json"] = json.dumps({"gap": "it was not asked"})
            data["checks"].append({"name": f"server.{name}", "status": "unavailable", "detail": ""})
    added["arithmetic.cases.observed.json"] = json.dumps({"cases": [{"name": "weights", "method": None}]})
    data["checks"].append({"name": "arithmetic", "status": "unavailable", "detail": ""})
    if data["offload"]["devices"]:
        added["arithmetic.quick.observed.json"] = json.dumps({"cases": [{"name": "quick", "method": None}]})
        data["checks"].append({"name": "arithmetic.quick", "status": "unavailable", "detail": ""})
    for filename, text in added.items():
        (folder / filename).write_text(text)
    data["files"] |= added


def unpack_samples(folder, evidence_format=1):
    """Every stored run of that format. kinds.tar.xz also has a pack, a signature and its public key."""
    for archive in FIXTURES.glob(f"format{evidence_format}/*.tar.xz"):
        shutil.unpack_archive(archive, folder, **TAR_FILTER)
    return folder


def read(folder):
    return json.loads((folder / "record.json").read_text())


def write(folder, data, seal=True):
    """With `seal`, as a forger who knows the format would."""
    if seal:
        data["files"] = {name: files.sha256(folder / name) for name in data["files"]}
        data["seal"] = seal_of(data)
    (folder / "record.json").write_text(json.dumps(data))


def into_a_pass(data):
    data |= {"verdict": "pass", "failure": None, "exit_code": 0}
    for check in data["checks"]:
        check["status"] = "pass" if check["status"] == "fail" else check["status"]


HOSTILE = "<script>document.title='run'</script> =cmd() [a](b)\n::error::x \x1b[2J"


def hostile(data):
    data["model"]["filename"] = data["host"]["cpu"] = data["failure"]["summary"] = HOSTILE
    data["recipe"]["model"]["path"] = data["failure"]["evidence"][0]["text"] = HOSTILE.replace("/", "")


def write_run(logs, sample, recipe, started, *, written=None, secrets=(), **parts):
    """Write a sealed record of `recipe` without logs, from the data of a captured pass. `parts` replace its keys.

    `written` is the file's time, and `secrets` are values to hide.
    """
    folder = logs / f"{folder_name(recipe.name, started)}-{next(_numbers):06x}"
    folder.mkdir(parents=True)
    data = sample | {"id": folder.name, "started": started.isoformat(), "finished": started.isoformat(), "files": {}}
    data |= {"subject": "source", "fingerprint": fingerprint_of(recipe).model_dump(mode="json")}
    data |= {"recipe": Secrets(tuple(secrets)).hide_in(recipe.model_dump(mode="json")), **parts}
    write(folder, data)
    os.utime(folder / "record.json", ((written or started).timestamp(),) * 2)
    return folder


def failing(stage="run", class_="crash"):
    """The parts of a record that failed."""
    failure = {"class": class_, "stage": stage, "summary": "planted", "hint": ""}
    return {"verdict": "fail", "exit_code": 1, "failure": failure}


def marked(cell_id):
    return {"cell": {"id": cell_id, "name": None}}


def audit_seal(stored):
    """An audit for records without logs."""
    result = "sound" if stored.is_sealed else "altered"
    return Audit(id=stored.record.id, verdict=stored.record.verdict, result=result, problems=("edited",))


_numbers = count()
