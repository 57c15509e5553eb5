"""Read original weights: convert them with the pinned tree's converters, and ask transformers for their tokenizer."""

import importlib
import json
import os
import re
import shlex
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from harness.errors import PrerequisiteError, StageError, bad_model
from harness.models.converter_faults import describe, repair, repairs_for
from harness.models.derived import PACKAGES, Made, installed_packages, made, need_room, remembered
from harness.models.header import HeaderError, read_header
from harness.models.safetensors_folder import Weights
from harness.schema.model import PROBES, LineageStep, Original
from harness.schema.results import Citation, FailureClass
from harness.system import environment, installation, process
from harness.system.progress import Progress

CONVERTER = "convert_hf_to_gguf.py"
SECONDS = 12 * 3600

_INSTALLER = "LLAMA_HARNESS_INSTALL_CONVERTER"  # the Makefile sets this to its install command
_WITHHELD = ("NO_LOCAL_GGUF", "HF_TOKEN", "HF_TOKEN_PATH", "HUGGING_FACE_HUB_TOKEN")
_LORA_CONVERTER = "convert_lora_to_gguf.py"
_LEAVE_ALONE = "Run again, and do not change it during the run."
_ERROR = re.compile(r"ERROR:[\w.-]+:(.+)|[\w.]*(?:Error|Exception): .+|.*failed to quantize: (.+)")
_HOST_LACKS = re.compile(r"^(ModuleNotFound|Import)Error: |No space left on device|requested and \d+ written")
_TOO_NEW = re.compile(r"not supported|not recognized|unknown model architecture")
_READ_TOKENIZER = Path(__file__).parent / "scripts/read_tokenizer.py"


def converter_packages(progress: Progress, log: Path) -> dict[str, str]:
    """Return the versions of the converter's packages. Under make, missing packages are installed first."""
    if len(installed_packages()) < len(PACKAGES) and (command := os.environ.get(_INSTALLER)):
        with progress.step("Installing the converter's packages"):
            process.run(shlex.split(command), timeout=SECONDS, log=log)
        importlib.invalidate_caches()
    installed = installed_packages()
    if missing := [name for name in PACKAGES if name not in installed]:
        hint = f"Install them: {installation.command_for_extra('convert')}"
        raise PrerequisiteError(f"reading safetensors models needs {', '.join(missing)}", hint)
    return installed


@contextmanager
def staged(weights: Weights, names: Iterable[str]) -> Iterator[tuple[Path, dict[str, str]]]:
    """Yield a folder with links to only the hashed files, and an environment that cannot download code."""
    with TemporaryDirectory(prefix="llama-harness-") as scratch:
        folder = Path(scratch, "weights", weights.name)
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to((weights.folder / name).resolve())
        private = {"HF_HOME": scratch, "HF_HUB_CACHE": scratch, "HF_MODULES_CACHE": scratch, "HF_HUB_OFFLINE": "1"}
        env = environment.for_child({**private, "PYTHONDONTWRITEBYTECODE": "1"})
        yield folder, {name: value for name, value in env.items() if name not in _WITHHELD}


@dataclass(frozen=True)
class Converter:
    """The converters of one commit. Each result is cached."""

    commit: str
    tree: Callable[[], AbstractContextManager[Path]]
    """It is called only if the source is needed."""
    log: Path
    progress: Progress

    def model(self, weights: Weights) -> AbstractContextManager[Made]:
        is_gemma = "gemma" in str(weights.config().get("model_type"))
        has_dense = is_gemma and any("_Dense/" in name for name in weights.files)
        flags = ("--outtype", "auto", *(["--sentence-transformers-dense-modules"] if has_dense else ()))
        return self._convert(CONVERTER, weights, flags, f"{weights.name}-{{FTYPE}}.gguf")

    def projector(self, weights: Weights) -> AbstractContextManager[Made]:
        return self._convert(CONVERTER, weights, ("--mmproj", "--outtype", "f16"), f"mmproj-{weights.name}-F16.gguf")

    def adapter(self, adapter: Weights, base: Weights) -> AbstractContextManager[Made]:
        return self._convert(_LORA_CONVERTER, adapter, ("--outtype", "f16"), f"{adapter.name}-LoRA-F16.gguf", base)

    def _convert(
        self, tool: str, weights: Weights, flags: tuple[str, ...], name: str, base: Weights | None = None
    ) -> AbstractContextManager[Made]:
        part = " for its projector" if "--mmproj" in flags else ""
        if repairs := repairs_for(weights):
            self.progress.notice(f"llama.cpp's converter {describe(repairs)}.")

        def make(folder: Path) -> dict[str, str]:
            need_room(folder, sum((weights.folder / each).stat().st_size for each in weights.files), "the conversion")
            packages = converter_packages(self.progress, self.log)
            with ExitStack() as held:
                source = held.enter_context(self.tree())
                staging, env = held.enter_context(staged(weights, weights.files))
                of_base = ["--base", held.enter_context(staged(base, base.small_files))[0]] if base else []
                held.enter_context(self.progress.step(f"Converting {weights.name}{part}"))
                repair(staging, repairs)
                argv = [sys.executable, source / tool, staging, *of_base, *flags, "--outfile", folder / name]
                done = process.run(list(map(str, argv)), env=env, cwd=staging.parent, timeout=SECONDS, log=self.log)
                check_tool(done, tool, self.log)
            if not weights.is_unchanged():
                raise bad_model(f"{weights.folder} changed during the conversion", _LEAVE_ALONE)
            return packages

        inputs = {**weights.files, **({f"base/{k}": v for k, v in base.small_files.items()} if base else {})}
        arguments = (weights.name, *flags, "--outfile", name, *(f"{a}={b or ''}" for a, b in repairs.items()))
        step = LineageStep(step="convert", tool=tool, commit=self.commit, arguments=arguments, inputs=inputs)
        return made(step, make, self.progress, partial(accept_gguf, tool, self.log))


def accept_gguf(tool: str, log: Path, folder: Path, hashes: Mapping[str, str]) -> None:
    """Check the written GGUF. The converter exits 0 and writes one even when it has found no tensors."""
    try:
        has_tensors = any([read_header(folder / name).tensors for name in hashes])  # noqa: C419 (reads them all)
    except HeaderError as error:
        raise bad_model(f"the file that {tool} wrote {error}", f"Read {log.name}.") from None
    if not has_tensors:
        raise bad_model(f"{tool} wrote no tensors", f"Read {log.name}.")


def check_tool(done: process.Finished, tool: str, log: Path) -> None:
    if done.ok:
        return
    if done.stopped:
        raise StageError("timeout", "model", f"{tool} did not end", f"Read {log.name}.")
    if done.status == -signal.SIGKILL:
        summary = f"{tool} was killed, most likely for lack of memory"
        raise StageError("allocation", "model", summary, "Free some memory.")
    lines = log.read_bytes().decode(errors="replace").split("\n")
    # The log also holds the errors of earlier commands.
    own = list(enumerate(lines, start=1))[-done.output.count("\n") - 1 :]
    errors = [(number, found) for number, text in own if (found := _ERROR.fullmatch(text[:500].strip()))][-1:]
    why = next((found[1] or found[2] or found[0] for _, found in errors), done.last_line[:200])
    if _HOST_LACKS.search(why):
        raise PrerequisiteError(f"{tool} failed: {why}", "Install what it names, or free some space.")
    class_, hint = _class_of(why, done.status)
    evidence = (Citation(file=log.name, line=number, text=found[0]) for number, found in errors)
    raise StageError(class_, "model", f"{tool} failed: {why}", hint or f"Read {log.name}.", evidence)


def _class_of(why: str, status: int) -> tuple[FailureClass, str | None]:
    if "Can not map tensor" in why:
        return "model-compatibility", (
            "The fault is in llama.cpp's converter, which knows the architecture and not this tensor. If it is no "
            "weight, load the model in transformers and save it again, which drops it. Otherwise pin a newer commit."
        )
    if "importance matrix" in why or "imatrix" in why:
        return "usage", "This type needs an importance matrix: set model.imatrix to one, or to a text."
    if _TOO_NEW.search(why):
        return "model-compatibility", "Pin a llama.cpp that knows this model and its tokenizer."
    if status in (127, -signal.SIGILL):
        return "runtime-environment", "Use binaries that were built for this host."
    return "crash" if status < 0 else "model-file", None


def read_original(weights: Weights, log: Path, progress: Progress) -> Original:
    """Read the tokenizer with transformers. The result is cached, because transformers takes seconds to start."""

    def read() -> Original:
        converter_packages(progress, log)
        with progress.step("Reading the original tokenizer"), staged(weights, weights.small_files) as (folder, env):
            result = folder.parent.parent / "out"
            argv: process.Argv = [sys.executable, "-P", _READ_TOKENIZER, folder, json.dumps(texts), result]
            check_tool(process.run(argv, env=env, cwd=folder.parent, timeout=600, log=log), "transformers", log)
            return Original.model_validate_json(result.read_bytes())

    texts = list(PROBES.values())
    return remembered(Original, [weights.small_files, texts], [f"models/scripts/{_READ_TOKENIZER.name}"], read)
