"""A step does work and writes evidence. It may ask a check what to do next, but gives no status."""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from harness.builds.binaries import Binaries
from harness.models.gguf_file import Model
from harness.programs.clean_environment import Sandbox
from harness.programs.flags.help import Flags
from harness.programs.llama_cli import ask_flags
from harness.records.recorder import RecordPart
from harness.records.run_folder import RunFolder
from harness.schema.build import CLI
from harness.schema.recipe import Recipe
from harness.system import process
from harness.system.progress import Progress

Parts = Generator[RecordPart | None, None, None]
"""A step yields whenever it has written evidence, with a part for the record if it has one."""


@dataclass(frozen=True)
class Context:
    """All that a step may use."""

    recipe: Recipe
    folder: RunFolder
    progress: Progress
    binaries: Binaries
    box: Sandbox
    model: Model
    _flags: dict[str, Flags] = field(default_factory=dict)

    @property
    def flags(self) -> Flags:
        return self.flags_of(CLI)

    @property
    def log_format(self) -> Literal["text", "json"]:
        return "json" if self.flags.logs_json else "text"

    def flags_of(self, program: str) -> Flags:
        if program not in self._flags:
            log = self.folder.path("help.log" if program == CLI else f"{program.removeprefix('llama-')}-help.log")
            self._flags[program] = ask_flags(self.binaries.program(program), self.box, log, self.recipe.run.timeout)
        return self._flags[program]

    def run(self, argv: process.Argv, log: str, **options: Any) -> process.Finished:
        """Run a program in the sandbox, for at most run.timeout."""
        path, timeout = self.folder.path(log), self.recipe.run.timeout
        return process.run(argv, env=self.box.env, cwd=self.box.cwd, timeout=timeout, log=path, **options)

    def with_recipe(self, recipe: Recipe, model: Model) -> "Context":
        """Return a copy for another model, without the variables that only this context's recipe sets."""
        dropped = self.recipe.run.env.keys() - recipe.run.env.keys()
        box = replace(self.box, env={name: value for name, value in self.box.env.items() if name not in dropped})
        return self.changed(recipe=recipe, model=model, box=box)

    def with_env(self, variables: Mapping[str, str]) -> "Context":
        return self.changed(box=replace(self.box, env={**self.box.env, **variables}))

    def changed(self, **fields: Any) -> "Context":
        return replace(self, **fields)


class Step(NamedTuple):
    checks: tuple[str, ...]
    """The checks that read its evidence. It runs unless all of them are off."""
    run: Callable[[Context], Parts]
    programs: tuple[str, ...] = ()
    """What the subject must supply beside llama-cli."""
