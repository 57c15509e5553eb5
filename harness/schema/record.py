"""What a record holds. The published JSON Schema is generated from these classes."""

from typing import Final, Literal

from pydantic import AwareDatetime

from harness.schema.base import Frozen
from harness.schema.build import Artifact, Build, Host, Source
from harness.schema.deployment import Deployment, Router
from harness.schema.model import ExtraModel, ModelIdentity, Workload
from harness.schema.observation import StoppedBy
from harness.schema.recipe import Accepted, Expectations, Recipe
from harness.schema.results import Check, Failure, Offload, Verdict
from harness.schema.server import Server
from harness.schema.speed import Bench, Bisection, Comparison, Row, Tuning

FORMAT: Final = 1
VARIANT = "variant."
"""The check of a variant of the CPU backend has this name, and then the variant's."""
EVIDENCE_FORMAT: Final = 6

Kind = Literal["verify", "build", "check-server", "bench", "tune", "compare", "bisect", "watch"]
SubjectKind = Literal["source", "folder", "archive", "server", "image", "wheel", "python"]


class Fingerprint(Frozen):
    """The inputs of a run that its stored recipe and `model` do not show. The three together identify the run."""

    files: dict[str, str | None] = {}
    """A digest of each file that a setting names, by `SETTING[POSITION]`. Null if there was no readable file."""
    secrets: dict[str, str] = {}
    """The scrypt digest of each setting in which the record hides a secret, by the setting's dotted key."""


class Run(Frozen):
    argv: tuple[str, ...]
    env: dict[str, str]
    """The recipe's variables, and those that steer drivers and the loader."""
    removed_env: tuple[str, ...]
    """The names of shell variables that were kept from llama.cpp."""
    inputs: dict[str, str] = {}
    """The SHA-256 of each file that run.args or run.env names, such as a LoRA adapter."""
    tokens: int
    """The tokens generated, as llama.cpp counts them."""
    reply: str
    thinking: str
    timings: dict[str, int | float]
    """As llama.cpp prints them. They are no measurement of speed. An emulated run has none."""
    cpu_features: tuple[str, ...] = ()
    """The extensions of the CPU backend that ran, as llama.cpp logs them."""


class WatchedModel(Frozen):
    """A model, a draft model or a projector. Loads of one file with the same placement are listed once."""

    path: str
    """Empty for a model that was not read from a named file."""
    identity: ModelIdentity | None
    """Null if the file could not be hashed as it was loaded."""
    offload: Offload
    computed: bool
    """False for a model that was only loaded, such as a projector that got no image."""


class Watch(Frozen):
    argv: tuple[str, ...]
    env: dict[str, str]
    """The variables that steer llama.cpp, the drivers and the loader."""
    expect: Expectations = Expectations()
    backend: str | None = None
    status: int | None = None
    """The program's exit status, or minus the signal that ended it."""
    stopped_by: StoppedBy | None = None
    models: tuple[WatchedModel, ...] = ()
    libraries: dict[str, str] = {}
    """The SHA-256 of each executable that loaded a model, and of its llama.cpp libraries, by path."""


class CellMark(Frozen):
    id: str
    name: str | None
    """Set for a cell that stands for one machine. Only records with this name count for that cell."""


class Difference(Frozen):
    topic: str
    a: str | None
    b: str | None


class Repeat(Frozen):
    record: str
    differences: tuple[Difference, ...]


class Record(Frozen):
    """One run of a command. A part is null if the run did not get that far."""

    format: Literal[1]
    evidence_format: Literal[1, 2, 4, 5, 6] = 1
    """From 2 on, the files beside the record hold the evidence of every check. Each number adds required checks."""
    id: str
    kind: Kind
    """A `build` record says that the build succeeded, and nothing about a run."""
    harness: str
    """The version of llama-harness that wrote it."""
    judge: str | None = None
    """A hash of the code that judged it."""
    cell: CellMark | None = None
    self_test: str | None = None
    """Set for a run of `self-test`: `recipe`, or the control's name. Such a record counts for no cell."""
    subject: SubjectKind | None = None
    """What was verified: a build of the recipe's commit, a kind of artifact, or a running server."""
    fingerprint: Fingerprint | None = None
    repeats: Repeat | None = None
    started: AwareDatetime
    finished: AwareDatetime | None = None
    """Null until the run ends. It stays null if the run was killed."""
    verdict: Verdict = "inconclusive"
    exit_code: int | None = None
    failure: Failure | None = None
    recipe: Recipe | None
    """Null for `watch`, and for a check-server that was given none."""
    host: Host
    source: Source | None = None
    """Null with --bin-dir."""
    build: Build | None = None
    artifact: Artifact | None = None
    """What was verified, where that was built elsewhere; or the pack or wheel that this run made."""
    model: ModelIdentity | None = None
    workload: Workload | None = None
    """What the model was asked to do. Null in older records, where it was chat."""
    run: Run | None = None
    offload: Offload = Offload()
    extra_models: tuple[ExtraModel, ...] = ()
    server: Server | None = None
    deployment: Deployment | None = None
    router: Router | None = None
    bench: Bench | None = None
    tuning: Tuning | None = None
    comparison: Comparison | None = None
    bisection: Bisection | None = None
    watch: Watch | None = None
    """For `watch`. `model` and `offload` are then those of its first model."""
    checks: tuple[Check, ...] = ()
    notices: tuple[str, ...] = ()
    files: dict[str, str] = {}
    """The SHA-256 of each file beside the record."""
    seal: str | None = None
    """The SHA-256 of all else in the record. It shows an edit; only a signature shows who made one."""

    @property
    def accepted(self) -> list[Accepted]:
        """The changes that the recipe accepts on the day of the run."""
        listed = self.recipe.compare.accept if self.recipe and self.recipe.compare else ()
        return [each for each in listed if each.until is None or self.started.date() <= each.until]

    @property
    def not_checked(self) -> tuple[str, ...]:
        """The checks whose evidence cannot exist for this run."""
        return tuple(dict.fromkeys(each.name for each in self.checks if each.status == "unavailable"))


_Inputs = Recipe | Fingerprint | Source | Build | Artifact | ModelIdentity | Workload | ExtraModel
RecordPart = _Inputs | Run | Server | Deployment | Row | Tuning | Comparison | Bisection | Watch
"""A part of the record. It is kept under its class's name, but for the model."""
