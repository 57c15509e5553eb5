"""Each parser with the code that consumes its result. Any exception but our own error is a finding."""

import io
import json
from contextlib import suppress
from functools import cache

from harness import HarnessError, explain, inspect_model, load_recipe
from harness.models.canary import write_model
from harness.records import store
from harness.records.diff import diff
from harness.records.store import Gathered
from harness.release.cells import cells_of, read_matrix
from harness.release.pages import formats, html_page
from harness.release.pages.overview import overview_of
from harness.reports.screens import run
from harness.verdicts.audit import audit
from tests.support.command import FIXTURES, ROOT
from tests.support.records import unpack_samples

ODD_VALUES = [None, True, 0, -1, 10**400, 1e308, 0.0, float("nan"), "", "\0", "\ud800", "../x", "x" * 300, [], {}]
ODD_VALUES += ["0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59", "fail", "pass", "bench", "check-server"]


def gguf(data, folder):
    (folder / "m.gguf").write_bytes(data)
    with suppress(HarnessError):
        identity = inspect_model(folder / "m.gguf")
        identity.model_dump_json()
        run.of_model(identity)


def log(data, folder):
    found = explain(io.BytesIO(data), expect="full")
    found.model_dump_json()
    run.of_explanation(found, expected=True)
    assert found.verdict != "pass" or found.offload.evidence


def recipe(data, folder):
    (path := folder / "r.yaml").write_bytes(data)
    with suppress(HarnessError):
        load_recipe(path).model_dump_json()
    with suppress(HarnessError):
        matrix = read_matrix(str(path))
        cells_of(matrix, dict.fromkeys(matrix.matrix.branches, "a" * 40))


def record(data, folder):
    """Changed bytes would seldom get past the JSON parser. So each line is an edit to a real record, sealed again."""
    samples = _runs(folder)
    sample, original = samples[sum(data[:1]) % len(samples)]
    edited = json.loads(original)
    for edit in data[1:].split(b"\n")[:4]:
        _edit(edited, edit)
    (sample / "record.json").write_text(json.dumps(edited | {"seal": store.seal_of(edited)}))
    with suppress(HarnessError):
        load_recipe(sample)
    with suppress(HarnessError):
        stored = store.read(sample)
        audit(stored)
        run.of_record(stored.record, stored.path)
        diff(stored.record, stored.record)
        overview = overview_of(Gathered([stored], []))
        for render in (formats.as_terminal, formats.as_markdown, formats.as_junit, html_page.as_html):
            render(overview)


@cache
def _runs(folder):
    return [(path.parent, path.read_text()) for path in sorted(unpack_samples(folder / "runs").glob("*/record.json"))]


def _places(data):
    for key, value in data.items() if isinstance(data, dict) else enumerate(data):
        yield data, key
        yield from _places(value) if isinstance(value, dict | list) else ()


def _edit(data, edit):
    """Two bytes choose a place, one the kind of change, and the rest is text."""
    places, how = list(_places(data)), sum(edit[2:3]) % (len(ODD_VALUES) + 3)
    parent, key = places[int.from_bytes(edit[:2]) % len(places)]
    if how < len(ODD_VALUES):
        parent[key] = json.loads(json.dumps(ODD_VALUES[how]))
    elif how == len(ODD_VALUES):
        del parent[key]
    else:
        parent[key] = edit[3:].decode(errors="replace")


TARGETS = {"gguf": gguf, "log": log, "recipe": recipe, "record": record}


def seeds(name, folder):
    if name == "gguf":
        import numpy as np

        few = {
            f"tokenizer.ggml.{key}": value for key, value in [("tokens", ["a"]), ("scores", [0.0]), ("token_type", [1])]
        }
        write_model(folder / "seed.gguf", {"w": np.ones((1, 32))}, few | {"general.author": "a"}, "llama")
        return [(folder / "seed.gguf").read_bytes()]
    if name == "log":
        texts = [path.read_bytes().splitlines(keepends=True) for path in sorted(FIXTURES.glob("logs/*"))]
        return [b"".join(lines[start : start + 40]) for lines in texts for start in range(0, len(lines), 40)]
    if name == "recipe":
        return [path.read_bytes() for top in (ROOT / "recipes", FIXTURES / "format1") for path in top.rglob("*.yaml")]
    return [bytes([run, 0, run * 19, run]) for run in range(13)]
