"""A step does work and writes evidence. It may ask a check what to do next, but gives no status."""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from harness.builds.binaries import Binaries
from harness.models.gguf_file import Extra, Model
from harness.processes.workloads import extra_arguments, program_for, prompt_for, workload_arguments
from harness.programs.clean_environment import Sandbox
from harness.programs.flags import Flags
from harness.programs.llama_cli import ask_flags
from harness.records.run_folder import RunFolder
from harness.schema.model import Workload
from harness.schema.recipe import Recipe
from harness.schema.record import RecordPart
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
    workload: Workload = Workload.CHAT
    extras: tuple[Extra, ...] = ()
    through: str | None = None
    """A program to use in place of the one that suits the workload."""
    _flags: dict[str, Flags] = field(default_factory=dict)

    @property
    def program(self) -> str:
        """The program that runs the workload."""
        has_chat_ui = self.flags_of(self.binaries.main).has_chat_ui
        return self.through or program_for(self.workload, self.binaries, has_chat_ui)

    @property
    def flags(self) -> Flags:
        return self.flags_of(self.program)

    def recipe_to_start(self, flags: Flags, is_served: bool = False) -> Recipe:
        """Return the recipe with the arguments for the workload and the extra models. Its own come last, and so win."""
        run, server = self.recipe.run, self.recipe.server
        needed, extras = workload_arguments(self.workload, is_served), self.extras
        if server and server.command:  # a flag that the line lacks is the user's fault, and must show
            needed = needed if self.workload is Workload.COMPLETION else ()
            extras = tuple(each for each in extras if not each.is_in_arguments)
        own = (*needed, *extra_arguments(self.recipe, extras, flags))
        return self.recipe.with_run(args=(*own, *run.args), prompt=prompt_for(self.workload, run))

    def flags_of(self, program: str) -> Flags:
        if program not in self._flags:
            log = "help.log" if program == self.binaries.main else f"{program.removeprefix('llama-')}-help.log"
            command, timeout = self.binaries.command(program), self.recipe.run.timeout
            self._flags[program] = ask_flags(program, command, self.box, self.folder.path(log), timeout)
        return self._flags[program]

    def run(self, argv: process.Argv, log: str, **options: Any) -> process.Finished:
        """Run a program in the sandbox, for at most run.timeout."""
        path, timeout = self.folder.path(log), self.recipe.run.timeout
        return self.box.run(argv, timeout=timeout, log=path, **options)

    def with_recipe(self, recipe: Recipe, model: Model) -> "Context":
        """Return a copy without the extra models, and without the variables that only this context's recipe sets."""
        dropped = self.recipe.run.env.keys() - recipe.run.env.keys()
        box = replace(self.box, env={name: value for name, value in self.box.env.items() if name not in dropped})
        workload = self.workload if model is self.model else Workload.CHAT
        return self.changed(recipe=recipe, model=model, box=box, workload=workload, extras=())

    def with_run(self, *args: str, **settings: object) -> "Context":
        """Return a copy with further arguments and other settings."""
        return self.changed(recipe=self.recipe.with_run(args=(*self.recipe.run.args, *args), **settings))

    def with_env(self, variables: Mapping[str, str]) -> "Context":
        return self.changed(box=self.box.with_env(variables))

    def changed(self, **fields: Any) -> "Context":
        return replace(self, **fields)


class Step(NamedTuple):
    checks: tuple[str, ...]
    """The checks that read its evidence. It runs unless all of them are off."""
    run: Callable[[Context], Parts]
    programs: tuple[str, ...] = ()
    """What the subject must supply beside the program that answers the prompt."""
