"""Convert weights to a GGUF with the pinned tree's converter, and quantize a GGUF with llama-quantize."""

import importlib
import os
import re
import shlex
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

from harness.errors import PrerequisiteError, StageError, bad_model
from harness.models.derived import Made, made, need_room
from harness.models.gguf_file import Model
from harness.models.header import HeaderError, read_header
from harness.models.safetensors_folder import Weights
from harness.schema.model import LineageStep
from harness.schema.results import Citation, FailureClass
from harness.system import environment, process
from harness.system.progress import Progress

CONVERTER = "convert_hf_to_gguf.py"
SECONDS = 12 * 3600

_PACKAGES = ("torch", "transformers", "tokenizers", "sentencepiece", "protobuf", "numpy")
_INSTALLER = "LLAMA_HARNESS_INSTALL_CONVERTER"  # the Makefile sets this to its install command
_WITHHELD = ("NO_LOCAL_GGUF", "HF_TOKEN", "HF_TOKEN_PATH", "HUGGING_FACE_HUB_TOKEN")
_FLOATS = ("F32", "F16", "BF16")
_ERROR = re.compile(r"ERROR:[\w.-]+:(.+)|[\w.]*(?:Error|Exception): .+|.*failed to quantize: (.+)")
_HOST_LACKS = re.compile(r"^(ModuleNotFound|Import)Error: |No space left on device|requested and \d+ written")
_TOO_NEW = re.compile(r"not supported|not recognized|Can not map tensor|unknown model architecture")


def converter_packages(progress: Progress, log: Path) -> dict[str, str]:
    """Return the versions of the converter's packages. Under make, missing packages are installed first."""
    if _missing_packages() and (command := os.environ.get(_INSTALLER)):
        with progress.step("Installing the converter's packages"):
            process.run(shlex.split(command), timeout=SECONDS, log=log)
        importlib.invalidate_caches()
    if missing := _missing_packages():
        hint = "Install them: `make converter`, or `pip install '.[convert]'` in the harness's folder."
        raise PrerequisiteError(f"reading safetensors models needs {', '.join(missing)}", hint)
    return {name: metadata.version(name) for name in _PACKAGES}


def _missing_packages() -> list[str]:
    return [name for name in _PACKAGES if not any(metadata.distributions(name=name))]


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


def converted(
    weights: Weights, commit: str, tree: Callable[[], AbstractContextManager[Path]], log: Path, progress: Progress
) -> AbstractContextManager[Made]:
    """Convert the weights, or reuse a cached conversion. `tree` is called only if the source is needed."""
    arguments = (weights.name, "--outtype", "auto", "--outfile", f"{weights.name}-{{FTYPE}}.gguf")

    def make(folder: Path) -> dict[str, str]:
        need_room(folder, sum((weights.folder / name).stat().st_size for name in weights.files), "the conversion")
        packages = converter_packages(progress, log)
        with (
            tree() as source,
            staged(weights, weights.files) as (staging, env),
            progress.step(f"Converting {weights.name}"),
        ):
            argv: process.Argv = [sys.executable, source / CONVERTER, staging, *arguments[1:-1], folder / arguments[-1]]
            check_tool(process.run(argv, env=env, cwd=staging.parent, timeout=SECONDS, log=log), CONVERTER, log)
        if not weights.is_unchanged():
            raise bad_model(
                f"{weights.folder} changed during the conversion", "Run again, and do not change it during the run."
            )
        return packages

    step = LineageStep(step="convert", tool=CONVERTER, commit=commit, arguments=arguments, inputs=dict(weights.files))
    return made(step, make, progress, partial(_accept, CONVERTER, log))


def _accept(tool: str, log: Path, folder: Path, hashes: Mapping[str, str]) -> None:
    """Check the written GGUF. The converter exits 0 and writes one even when it has found no tensors."""
    try:
        has_tensors = any([read_header(folder / name).tensors for name in hashes])  # noqa: C419 (reads them all)
    except HeaderError as error:
        raise bad_model(f"the file that {tool} wrote {error}", f"Read {log.name}.") from None
    if not has_tensors:
        raise bad_model(f"{tool} wrote no tensors", f"Read {log.name}.")


def needs_quantizing(model: Model, wanted: str | None) -> bool:
    found = model.identity.quantization
    if wanted in (None, found):
        return False
    if found not in _FLOATS:
        hint = "Quantizing twice loses quality. Give the safetensors or an F16 GGUF, or set model.quantize to null."
        raise bad_model(f"{model.identity.filename} is already {found}, and the recipe wants {wanted}", hint)
    return True


def quantized(
    model: Model, kind: str, program: Path, tool: LineageStep, env: Mapping[str, str], log: Path, progress: Progress
) -> AbstractContextManager[Made]:
    """Quantize the model, or reuse a cached result. `tool` has llama-quantize's commit and hashes."""
    identity = model.identity
    stem = re.sub(r"([-._]B?F(16|32))?(-\d{5}-of-\d{5})?\.gguf$", "", identity.filename, flags=re.IGNORECASE)
    name = f"{stem}-{kind}.gguf"

    def make(folder: Path) -> None:
        need_room(folder, identity.bytes * (2 if kind == "F32" else 1), "quantizing")
        with progress.step(f"Quantizing to {kind}"):
            done = process.run(
                [program, model.path, folder / name, kind], env=env, cwd=folder, timeout=SECONDS, log=log
            )
        check_tool(done, program.name, log)
        if not model.is_unchanged():
            raise bad_model(
                f"{model.path} changed while it was quantized", "Run again, and do not change it during the run."
            )

    inputs = {each.filename: each.sha256 for each in identity.shards} or {identity.filename: identity.sha256}
    step = tool.model_copy(update={"arguments": (identity.filename, name, kind), "inputs": inputs})
    return made(step, make, progress, partial(_accept, program.name, log))


def check_tool(done: process.Finished, tool: str, log: Path) -> None:
    if done.ok:
        return
    if done.stopped:
        raise StageError("timeout", "model", f"{tool} did not end", f"Read {log.name}.")
    if done.status == -signal.SIGKILL:
        raise StageError(
            "allocation", "model", f"{tool} was killed, most likely for lack of memory", "Free some memory."
        )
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
    if _TOO_NEW.search(why):
        return "model-compatibility", "Pin a llama.cpp that knows this model and its tokenizer."
    if status in (127, -signal.SIGILL):
        return "runtime-environment", "Use binaries that were built for this host."
    return "crash" if status < 0 else "model-file", None
