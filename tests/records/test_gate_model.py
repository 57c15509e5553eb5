"""Random histories of runs, edits and clock skews, judged by the gate and by a model that knows what happened."""

import random
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from harness import load_recipe
from harness.records.fingerprint import hash_file
from harness.records.store import gather
from harness.release.cells import Cell
from harness.release.decide import Policy, gate
from harness.schema.matrix import Traits
from tests.support.records import audit_seal, captured, failing, marked, read, write, write_run

NOW = datetime(2027, 1, 1, tzinfo=UTC)
AMBIENT_SECRET = "the word"  # part of the default prompt


@dataclass
class Run:
    name: str
    is_marked: bool
    kind: str
    passed: bool
    from_source: bool
    settings: tuple
    adapter: str
    folder: Path
    is_damaged: bool = False


class World:
    """Two recipes that share an adapter, and the runs so far, in their true order."""

    def __init__(self, folder, sample, base, rng):
        folder.mkdir()
        self.folder, self.sample, self.base, self.rng = folder, sample, base, rng
        self.settings, self.runs, self.is_tidy = dict.fromkeys("ab", (16, "first-secret")), [], True
        self.adapter = folder / "lora.gguf"
        self.adapter.write_text("one")

    def recipe(self, name):
        tokens, secret = self.settings[name]
        changes = {"tokens": tokens, "env.MY_TOKEN": secret, "args": ["--lora", str(self.adapter)]}
        return self.base.model_copy(update={"name": name, "run": self.base.run.changed(changes)})

    def step(self, when):
        rng, draw = self.rng, self.rng.random()
        if draw < 0.06:
            self.adapter.write_text(rng.choice(["one", "two"]))
        elif draw < 0.12:
            self.settings[rng.choice("ab")] = (rng.choice([8, 16]), rng.choice(["first-secret", "second-secret"]))
        elif draw < 0.2 and self.runs:
            self.damage(rng.choice(self.runs))
        else:
            self.run(rng.choice("ab"), when)

    def run(self, name, when):
        rng = self.rng
        kind, passed = rng.choice(["verify"] * 6 + ["bench", "tune", "build"]), rng.random() < 0.7
        is_marked, from_source = kind == "verify" and rng.random() < 0.6, rng.random() < 0.9
        # A failure from a clock that is behind cannot be told from an older one.
        skew = rng.choice([0] * 9 + [25, 50, 600] + [-50] * passed)
        self.is_tidy &= not skew
        parts = {"kind": kind} | ({} if passed else failing()) | (marked(f"{name}@own") if is_marked else {})
        parts |= {} if from_source else {"subject": "archive", "source": None, "build": None}
        started, secrets = when + timedelta(minutes=skew), [AMBIENT_SECRET] * (not passed and rng.random() < 0.5)
        logs, recipe = self.folder / "logs", self.recipe(name)
        folder = write_run(logs, self.sample, recipe, started, written=when, secrets=secrets, **parts)
        state = self.settings[name], self.adapter.read_text()
        self.runs.append(Run(name, is_marked, kind, passed, from_source, *state, folder))

    def damage(self, run):
        if run.is_damaged:
            return
        run.is_damaged, self.is_tidy, how = True, False, self.rng.choice(["remove", "cut", "edit"])
        if how == "remove":
            (run.folder / "record.json").unlink()
        elif how == "cut":
            (run.folder / "record.json").write_text("{")
        else:
            write(run.folder, read(run.folder) | {"kind": "build", "started": "2020-01-01T00:00:00Z"}, seal=False)

    def owners(self, run):
        fitting = [name for name, settings in self.settings.items() if settings == run.settings]
        return [run.name] if run.name in fitting else [] if run.is_marked or run.is_damaged else fitting

    def model_passes(self, name):
        """A cell passes if it has an intact pass of `verify` with today's inputs, and no failure after that."""
        for run in reversed(self.runs):
            if run.from_source and name in self.owners(run):
                if not run.passed:
                    return False
                if run.kind == "verify" and not run.is_damaged and run.adapter == self.adapter.read_text():
                    return True
        return False

    def gate_passes(self):
        cells = [Cell(f"{name}@own", None, self.recipe(name), Traits()) for name in "ab"]
        result = gate(cells, gather([self.folder]), Policy(NOW, timedelta(days=7), (), audit_seal, hash_file))
        return [each.status == "pass" for each in result.cells]


def test_the_gate_passes_only_where_the_model_does(tmp_path):
    sample, base, passes = read(captured("cpu", tmp_path / "sample")), load_recipe("cpu"), 0
    for seed in range(200):
        rng = random.Random(seed)
        world = World(tmp_path / str(seed), sample, base, rng)
        for left in range(rng.randint(1, 9), 0, -1):
            world.step(NOW - timedelta(minutes=10 * left))
        for name, passed in zip("ab", world.gate_passes(), strict=True):
            expected = world.model_passes(name)
            assert expected or not passed, f"seed {seed}: a false pass of {name}"
            assert passed == expected or not world.is_tidy, f"seed {seed}: a false gap for {name}"
            passes += passed
    assert passes > 60
