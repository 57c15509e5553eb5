"""Ask Podman or Docker about an image, and for its files. No image is ever pulled."""

import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.errors import PrerequisiteError, UsageError
from harness.schema.build import Image
from harness.system import cache, files, interrupts, process, tar_files

ENGINE_VARIABLE = "LLAMA_HARNESS_ENGINE"
_SECONDS = 3600
_SETTINGS = "{{.SecurityOptions}} {{.DriverStatus}} {{range $name, $_ := .Runtimes}}runtime={{$name}} {{end}}."


@dataclass
class Name:
    """The name of a container, which is removed at the end unless it is kept."""

    text: str
    keep: bool = False


@dataclass(frozen=True)
class Engine:
    """An engine that has the image."""

    program: str
    image_id: str
    """The engine's own id for the image. Unlike a name, it cannot come to mean another image."""
    is_podman: bool

    @cached_property
    def settings(self) -> str:
        """Docker's security options, image store and runtimes."""
        return "" if self.is_podman else _ask(self.program, "info", "--format", _SETTINGS).output

    def process_of(self, container: str) -> int:
        """Return 0 unless the container is running."""
        said = _ask(self.program, "inspect", "--format", "{{.State.Pid}}", container).last_line
        return int(said) if said.isdigit() else 0

    def export(self, target: Path) -> None:
        """Write the image's file system as a tar archive."""
        with self.container() as name:
            self._read(target, "create", "--name", name.text, "--entrypoint", "/none", self.image_id)
            self._read(target, "export", "--output", str(target), name.text)

    def hash_of_configuration(self) -> str:
        """That is the id, except in Docker's containerd store, where only the saved image shows it."""
        if "io.containerd.snapshotter" not in self.settings:
            return self.image_id
        if not (kept := cache.entry("image-ids", self.image_id)).exists():
            with tempfile.TemporaryDirectory(dir=kept.parent) as scratch:
                self._read(saved := Path(scratch, "image.tar"), "save", "--output", str(saved), self.image_id)
                tar_files.extract(saved, out := Path(scratch, "out"), rename={"manifest.json": "manifest.json"}.get)
                files.write_text(kept, Path(json.loads((out / "manifest.json").read_bytes())[0]["Config"]).stem)
        return kept.read_text()

    def _read(self, target: Path, *args: str) -> None:
        if not (done := process.run([self.program, *args], timeout=_SECONDS, cwd=target.parent)).ok:
            raise PrerequisiteError(f"the image cannot be read: {done.last_line}", _check(self.program))

    @contextmanager
    def container(self) -> Iterator[Name]:
        """A container is no child of the harness, so it is removed by name, also after a kill."""
        name = Name(f"llama-harness-{uuid.uuid4().hex[:16]}")
        remove = [self.program, "rm", "--force", "--volumes", name.text]
        interrupts.add_cleanup(name.text, {"command": remove})
        try:
            yield name
        finally:
            if not name.keep:
                process.run(remove, timeout=120)
            interrupts.remove_cleanup(name.text)


def find_image(name: str) -> tuple[Engine, Image]:
    """Return the first engine that has the image. Raises `UsageError` if none has."""
    wanted = [os.environ[ENGINE_VARIABLE]] if os.environ.get(ENGINE_VARIABLE) else ["podman", "docker"]
    if not (programs := list(filter(None, map(shutil.which, wanted)))):
        hint = f"Install it, or name it in {ENGINE_VARIABLE}."
        raise PrerequisiteError(f"an image needs {' or '.join(wanted)}", hint)
    for program in programs:
        if (done := _ask(program, "image", "inspect", name)).ok:
            return _described(program, name, json.loads(done.output)[0])
    if not (listed := process.run([programs[0], "images"], timeout=120)).ok:
        raise PrerequisiteError(f"{programs[0]} does not work: {listed.last_line}", _check(programs[0]))
    raise UsageError(f"this host has no image {name}", f"Get it first, as with: {Path(programs[0]).name} pull {name}")


def _described(program: str, name: str, found: dict[str, Any]) -> tuple[Engine, Image]:
    is_podman = "podman" in process.run([program, "--version"], timeout=60).output.lower()
    engine, config = Engine(program, found["Id"].removeprefix("sha256:"), is_podman), found.get("Config") or {}
    return engine, Image(
        name=name,
        id=engine.hash_of_configuration(),
        workdir=config.get("WorkingDir") or None,
        digests=tuple(sorted(found.get("RepoDigests") or ())),
        env={key: value for key, _, value in (each.partition("=") for each in config.get("Env") or ())},
    )


def _ask(program: str, *args: str) -> process.Finished:
    with open(os.devnull, "wb") as warnings:  # noqa: PTH123
        return process.run([program, *args], timeout=120, stderr=warnings)


def _check(program: str) -> str:
    return f"Check that `{Path(program).name} info` works for this user."
