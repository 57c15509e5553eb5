"""Ask Podman or Docker about an image, and for its files. No image is ever pulled."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.errors import PrerequisiteError, UsageError
from harness.schema.artifact import Image
from harness.system import guardian_pipe, process

ENGINE_VARIABLE = "LLAMA_HARNESS_ENGINE"
_SECONDS = 3600


@dataclass
class Name:
    """The name of a container, which is removed at the end unless it is kept."""

    text: str
    keep: bool = False


@dataclass(frozen=True)
class Engine:
    program: str
    is_podman: bool

    def ask(self, *args: str) -> process.Finished:
        with open(os.devnull, "wb") as warnings:  # noqa: PTH123
            return process.run([self.program, *args], timeout=120, stderr=warnings)

    def inspect(self, name: str) -> Image | None:
        """Return an image with all its variables, or None if this engine does not have it."""
        if not (done := self.ask("image", "inspect", name)).ok:
            return None
        found = json.loads(done.output)[0]
        settings = (each.partition("=") for each in (found.get("Config") or {}).get("Env") or ())
        return Image(
            name=name,
            id=found["Id"].removeprefix("sha256:"),
            digests=tuple(sorted(found.get("RepoDigests") or ())),
            env={key: value for key, _, value in settings},
        )

    def export(self, image: Image, target: Path) -> None:
        """Write the image's file system as a tar archive."""
        with self.container() as name:
            create = ["create", "--name", name.text, "--entrypoint", "/none", image.id]
            for args in (create, ["export", "--output", str(target), name.text]):
                if not (done := process.run([self.program, *args], timeout=_SECONDS, cwd=target.parent)).ok:
                    raise PrerequisiteError(f"{image.name} cannot be read: {done.last_line}", _check(self.program))

    @contextmanager
    def container(self) -> Iterator[Name]:
        """A container is no child of the harness, so it is removed by name, also after a kill."""
        name = Name(f"llama-harness-{uuid.uuid4().hex[:16]}")
        remove = [self.program, "rm", "--force", "--volumes", name.text]
        guardian_pipe.add_task(name.text, {"command": remove})
        try:
            yield name
        finally:
            if not name.keep:
                process.run(remove, timeout=120)
            guardian_pipe.remove_task(name.text)


def find_image(name: str) -> tuple[Engine, Image]:
    """Return the first engine that has the image. Raises `UsageError` if none has."""
    wanted = [os.environ[ENGINE_VARIABLE]] if os.environ.get(ENGINE_VARIABLE) else ["podman", "docker"]
    if not (programs := list(filter(None, map(shutil.which, wanted)))):
        raise PrerequisiteError(
            f"an image needs {' or '.join(wanted)}", f"Install it, or name it in {ENGINE_VARIABLE}."
        )
    for program in programs:
        engine = Engine(program, "podman" in process.run([program, "--version"], timeout=60).output.lower())
        if image := engine.inspect(name):
            return engine, image
    if not (listed := process.run([programs[0], "images"], timeout=120)).ok:
        raise PrerequisiteError(f"{programs[0]} does not work: {listed.last_line}", _check(programs[0]))
    raise UsageError(f"this host has no image {name}", f"Get it first, as with: {Path(programs[0]).name} pull {name}")


def _check(program: str) -> str:
    return f"Check that `{Path(program).name} info` works for this user."
