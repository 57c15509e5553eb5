"""Quantize a GGUF with llama-quantize, and compute the importance matrix that some types need."""

import re
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness.errors import bad_model
from harness.models.convert import SECONDS, accept_gguf, check_tool
from harness.models.derived import Made, hash_shown, made, need_room
from harness.models.gguf_file import Model
from harness.schema.model import LineageStep
from harness.system import files, logfile, process
from harness.system.progress import Progress

_FLOATS = ("F32", "F16", "BF16")
_LONG_TEXT_BYTES = 16 << 10


def needs_quantizing(model: Model, wanted: str | None) -> bool:
    found = model.identity.quantization
    if wanted in (None, found):
        return False
    if found not in _FLOATS:
        hint = "Quantizing twice loses quality. Give the safetensors or an F16 GGUF, or set model.quantize to null."
        raise bad_model(f"{model.identity.filename} is already {found}, and the recipe wants {wanted}", hint)
    return True


def is_text(imatrix: Path) -> bool:
    """Whether model.imatrix names a calibration text. Both formats of a matrix have NULs in their first bytes."""
    if not imatrix.is_file():
        raise bad_model(f"{imatrix} is not a file", "Set model.imatrix to an importance matrix, or to a text.")
    return "\0" not in next(iter(logfile.from_file(imatrix).pieces), "")[:64]


@dataclass(frozen=True)
class Tool:
    """One of llama.cpp's programs. It runs in `folder`, so that it writes no path of this host into its result."""

    run: Callable[..., process.Finished]
    folder: Path
    step: LineageStep
    log: Path
    progress: Progress

    def imatrix(self, model: Model, text: Path) -> AbstractContextManager[Made]:
        # llama-imatrix needs two contexts of text.
        context, name = "512" if text.stat().st_size > _LONG_TEXT_BYTES else "128", "imatrix.gguf"

        def make(folder: Path) -> None:
            files.write_text(self.folder / "text", "".join(logfile.from_file(text).pieces).replace("\r\n", "\n"))
            args: process.Argv = ["-m", model.path, "-f", "text", "-c", context, "--no-ppl", "-o", folder / name]
            with self.progress.step(f"Computing an importance matrix from {text.name}"):
                self._run(model, folder, args)

        def accept(folder: Path, hashes: dict[str, str]) -> None:
            if not hashes:
                raise bad_model(f"{text.name} gave no importance matrix", f"Give a longer text. See {self.log.name}.")

        return made(self._step(model, text, ("-c", context)), make, self.progress, accept)

    def quantized(self, model: Model, kind: str, imatrix: Path | None) -> AbstractContextManager[Made]:
        identity, flags = model.identity, ("--imatrix", "imatrix") if imatrix else ()
        stem = re.sub(r"([-._]B?F(16|32))?(-\d{5}-of-\d{5})?\.gguf$", "", identity.filename, flags=re.IGNORECASE)
        name = f"{stem}-{kind}.gguf"

        def make(folder: Path) -> None:
            need_room(folder, identity.bytes * (2 if kind == "F32" else 1), "quantizing")
            if imatrix:
                shutil.copyfile(imatrix, self.folder / "imatrix")
            with self.progress.step(f"Quantizing to {kind}"):
                self._run(model, folder, [*flags, model.path, folder / name, kind])

        step = self._step(model, imatrix, (*flags, identity.filename, name, kind))
        return made(step, make, self.progress, partial(accept_gguf, str(step.tool), self.log))

    def _step(self, model: Model, further: Path | None, arguments: tuple[str, ...]) -> LineageStep:
        identity = model.identity
        inputs = {each.filename: each.sha256 for each in identity.shards} or {identity.filename: identity.sha256}
        inputs |= {further.name: hash_shown(further, self.progress)} if further else {}
        return self.step.model_copy(update={"arguments": arguments, "inputs": inputs})

    def _run(self, model: Model, output: Path, args: process.Argv) -> None:
        done = self.run(args, writes=(output,), timeout=SECONDS, log=self.log)
        if not done.ok:
            files.raise_if_full(output, done.output)
        if "you need at least" in done.output:
            return
        check_tool(done, str(self.step.tool), self.log)
        model.check_unchanged()
