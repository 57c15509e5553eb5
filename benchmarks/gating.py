"""The time that the gate takes for the largest matrix and many records."""

import json
import resource
from datetime import UTC, datetime, timedelta

from benchmarks.common import harness, report, timed
from harness.records.fingerprint import fingerprint_of
from harness.records.store import folder_name, seal_of
from harness.release.cells import MAX_CELLS, cells_of, read_matrix
from tests.support.records import captured, read

RECORDS = 10_000


def write_records(folder, cells):
    """Write a pass for each cell every four hours. Half are plain runs, which are matched by their settings alone."""
    sample = captured("cpu", folder / "sample")
    original, now = read(sample), datetime.now(UTC)
    for number in range(RECORDS):
        night, cell = number // len(cells), cells[number % len(cells)]
        started = now - timedelta(hours=4 * night + 1)
        run = folder / "logs" / f"{folder_name(cell.recipe.name, started)}-{number:06x}"
        run.mkdir(parents=True)
        for name in original["files"]:
            (run / name).hardlink_to(sample / name)
        data = original | {"id": run.name, "started": started.isoformat(), "finished": started.isoformat()}
        data |= {"recipe": cell.recipe.model_dump(mode="json"), "fingerprint": fingerprint_of(cell.recipe).model_dump()}
        data["cell"] = {"id": cell.id, "name": None} if night % 2 else None
        (run / "record.json").write_text(json.dumps(data | {"seal": seal_of(data)}, indent=2))


def gate(folder):
    for number in range(MAX_CELLS):
        (folder / f"r{number}.yaml").write_text(f"source: default\nbackend: cpu\nrun: {{seed: {number}}}")
    (folder / "m.yaml").write_text(f"recipes: [{', '.join(f'r{number}.yaml' for number in range(MAX_CELLS))}]")
    write_records(folder, cells_of(read_matrix(str(folder / "m.yaml")), {}))
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    seconds, result = timed(harness, folder, "gate", "m.yaml")
    cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    assert result["verdict"] == "pass", result["cells"][0]
    name = f"gate, {MAX_CELLS} cells and {RECORDS:,} records"
    yield report(name, f"{seconds:.1f} s, with {cpu:.1f} s of CPU", "10 s", seconds <= 10)
