"""Made-up nights of a matrix, from captured records."""

import hashlib
import random
from datetime import UTC, datetime, timedelta

from harness import load_recipe
from tests.support.records import captured, marked, read, write_run


def commit_on(night):
    return hashlib.sha1(bytes([night])).hexdigest()


def write_nights(logs, backend="cpu", nights=30, speed=lambda night: 100, change=lambda night: {}):
    """Write a record with one speed for each night. `change` gives the parts that differ in a night."""
    sample, noise = read(captured("served", logs.parent / "samples")), random.Random(backend)
    sample["model"]["lineage"] = []
    for night in range(nights):
        recipe = load_recipe(backend, pin=commit_on(night))
        row = sample["bench"]["rows"][0] | {"tokens_per_second": speed(night) * noise.gauss(1, 0.02)}
        parts = {"source": sample["source"] | {"commit": commit_on(night)}, "bench": {"rows": [row]}}
        started = datetime.now(UTC) - timedelta(days=nights - night)
        write_run(logs, sample, recipe, started, **parts | marked(f"{backend}@master") | change(night))
    return sample
