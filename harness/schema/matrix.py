"""What a matrix file holds, which has a published JSON Schema, and what `matrix` and `gate` print."""

from datetime import date, datetime
from typing import Annotated, Literal

from pydantic import Field

from harness.schema.base import ANY_CASE, LIST, Count, Frozen, Natural, Scalar, Text, shaped
from harness.schema.recipe import ArtifactSettings

Names = Annotated[tuple[Text, ...], LIST]
Word = Annotated[str, shaped(r"[A-Za-z0-9][A-Za-z0-9._-]*", "is not a plain word")]
Label = Annotated[str, shaped(r"\w[\w .:/=,@+-]*", "is not a plain label")]
Branch = Annotated[str, shaped(r"[A-Za-z0-9][A-Za-z0-9./_-]*", "is not the name of a branch")]
Status = Literal["pass", "fail", "inconclusive", "missing", "built", "not run"]


class Slurm(Frozen):
    constraint: Text | None = None
    partition: Text | None = None
    gpus: Natural | None = None
    """By default 1 where the recipe wants a real GPU."""
    cpus: Count | None = None
    """By default 8, or as many as the smallest node has."""
    memory: Scalar | None = None
    """As sbatch takes it, such as 64G. By default, enough for the compilers and for a model that is on this host."""
    time: Scalar | None = None
    """As sbatch takes it, such as 90 or 1:30:00."""
    args: tuple[Scalar, ...] = ()


class Host(Frozen):
    ssh: Annotated[str, shaped(r"\w[\w.@:/\[\]%+-]*", "is not what ssh takes, such as gpu1 or user@host")]
    """Ports, keys and jump hosts come from ~/.ssh/config."""
    labels: Annotated[tuple[Label, ...], LIST] = ()
    python: Annotated[str, shaped(r"[\w~/][\w./+@-]*", "is not a plain path")] = "python3"
    folder: Text = "~/.cache/llama-harness-ssh"
    """Where it keeps what it is sent."""
    models: Names = ()
    """Its folders with models. A file of the same name and hash there is not sent."""
    key: Text | None = None
    """A private key on the host, which then signs its records."""


class Selector(Frozen):
    """Each key may be a pattern, such as `v0.*`. One that is left out matches everything."""

    recipe: Names = ()
    pin: Names = ()
    model: Names = ()


class Traits(Frozen):
    required: bool = True
    labels: Annotated[tuple[Label, ...], LIST] = ()
    """The labels of the CI runner. Without any, a hosted runner takes the cell."""
    image: Label | None = None
    """The container for its CI job."""
    image_options: Text | None = None
    """The options of `docker create` for that container on GitHub. By default they pass in the backend's GPUs."""
    set: Names = ()
    """Changes to the recipe, as for --set."""
    variants: Annotated[tuple[Annotated[Word, ANY_CASE], ...], LIST] = ()
    """Variants of the CPU backend, such as haswell, that must each have passed on some host."""
    slurm: Slurm = Slurm()


class Rule(Selector, Traits):
    """Traits for the cells that match. A later rule wins."""


class Extra(Selector, Traits):
    name: Word | None = None
    """Tells apart cells that differ only in their machine."""
    id: Annotated[str, shaped(r"[\w.-]*@[\w.+-]+", "is not a cell's id")] | None = None
    """`bundle` writes it, so that the cell's records count for the matrix that it came from."""
    artifact: ArtifactSettings | None = None
    """What the cell verifies in place of a build. The gate goes by its hash."""


class Waiver(Frozen):
    cell: Text
    reason: Annotated[Text, shaped(r".*\S.*", "is no reason")]
    until: date
    """The last day on which it holds, in UTC."""

    def holds_at(self, now: datetime) -> bool:
        return self.until >= now.date()


class Matrix(Frozen):
    """Recipes, pins and models, crossed."""

    format: Annotated[int, Field(ge=1, le=1)] = 1
    recipes: Names = ()
    pins: Names = ()
    """Without pins or branches, each recipe has its own pin."""
    branches: Annotated[tuple[Branch, ...], LIST] = ()
    models: Names = ()
    source: Text | None = None
    """As --source."""
    production: Text | None = None
    """The pin that is in production. A cell of any other llama.cpp passes only if it can take that one's place."""
    exclude: tuple[Selector, ...] = ()
    include: tuple[Extra, ...] = ()
    """Further cells. One without `pin` or `model` is crossed with the matrix's."""
    rules: tuple[Rule, ...] = ()
    hosts: dict[Word, Host] = {}
    """The machines of `matrix --ssh`."""
    max_age_days: Annotated[int, Field(ge=1, le=36500)] = 7
    waivers: tuple[Waiver, ...] = ()


class Damaged(Frozen):
    path: str
    problem: str
    may_hide_a_run: bool = Field(default=True, exclude=True)
    """False for a stray file with no log beside it."""


class CellResult(Frozen):
    id: str
    commit: str
    artifact: str | None = None
    """For a cell that names an artifact, its hash. Empty if that is not known."""
    required: bool
    status: Status
    reason: str = ""
    record: str | None = None
    flaky: bool = False
    """Whether the cell has both passed and failed."""
    waiver: Waiver | None = None
    not_checked: tuple[str, ...] = ()
    """For a pass, the checks that were unavailable, and the settings whose files this host could not compare."""
    signed_by: str | None = None

    @property
    def caveat(self) -> str:
        return f"not checked: {', '.join(self.not_checked)}" if self.not_checked else ""

    @property
    def blocks(self) -> bool:
        return self.required and self.status != "pass" and not self.waiver

    @property
    def notes(self) -> list[str]:
        return [note for note, holds in (("optional", not self.required), ("flaky", self.flaky)) if holds]


class Gate(Frozen):
    verdict: Literal["pass", "fail"]
    summary: str
    signatures_checked: bool = False
    cells: tuple[CellResult, ...]
    damaged: tuple[Damaged, ...]
