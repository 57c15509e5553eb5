"""A tiny safetensors model, and stand-ins for the programs that read one: they need neither torch nor a build."""

import io
import json
import struct
import tarfile

import numpy as np
import pytest

from harness import HarnessError, load_recipe
from harness.commands.model import make_model
from harness.system.progress import SILENT
from tests.support import models
from tests.support.project import Project


def safetensors(data=b"\0" * 8):
    header = json.dumps({"w": {"dtype": "U8", "shape": [len(data)], "data_offsets": [0, len(data)]}}).encode()
    return struct.pack("<Q", len(header)) + header + data


MODEL = {"config.json": b"{}", "model.safetensors": safetensors(), "tokenizer.json": b'{"shift": 0}'}
ADAPTER = {"adapter_config.json": b"{}", "adapter_model.safetensors": safetensors()}


def under(folder, files):
    return {f"{folder}/{name}": data for name, data in files.items()}


def write_folder(folder, files=MODEL):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def write_tar(path, members, mode="w"):
    """A member is its bytes, or its type and the name that it links to."""
    with tarfile.open(path, mode) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
            else:
                member.type, member.linkname = content
                archive.addfile(member)
    return path


# config.json's `script` lets a test make the converter misbehave.
_CONVERTER = """\
import json, os, sys
from pathlib import Path
folder, output = Path(sys.argv[1]), Path(sys.argv[-1].format(FTYPE="F16"))
names = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
with open(os.environ["STAND_IN_CALLS"], "a") as calls:
    print(json.dumps({"tool": "convert", "files": names, "env": dict(os.environ)}), file=calls)
output.write_bytes(Path(os.environ["STAND_IN_F16"]).read_bytes())
exec(json.loads((folder / "config.json").read_text()).get("script", ""))
"""

# A token is a byte plus tokenizer.json's `shift`, which is 0 in the stand-in for llama-tokenize.
_TRANSFORMERS = """\
import json
from pathlib import Path

class PreTrainedTokenizerFast:
    chat_template = bos_token = eos_token = bos_token_id = eos_token_id = cls_token_id = sep_token_id = None

    def __init__(self, tokenizer_file):
        self.shift = json.loads(Path(tokenizer_file).read_text())["shift"]

    def get_added_vocab(self):
        return {"<end>": 256}

    def encode(self, text, add_special_tokens):
        return [1] * add_special_tokens + ([] if self.shift is None else self.shifted(text))

    def shifted(self, text):
        return [byte + self.shift * (byte > 127) for byte in text.encode()]

class AutoTokenizer:
    def from_pretrained(folder, trust_remote_code):
        assert not trust_remote_code
        return PreTrainedTokenizerFast(Path(folder, "tokenizer.json"))
"""
_PACKAGES = ("torch", "transformers", "tokenizers", "sentencepiece", "protobuf", "numpy")


class StandIns:
    """A commit with a converter, a folder for --bin-dir, and a folder of Python packages."""

    def __init__(self, folder):
        tensors = {"w": np.ones((32, 32))}
        self.f16 = models.variant(folder / "f16.gguf", {"general.file_type": 1}, tensors)
        self.q4 = models.variant(folder / "q4.gguf", {"general.file_type": 15}, tensors)
        self.project = Project(folder / "upstream")
        self.project.commit({"convert_hf_to_gguf.py": _CONVERTER})
        installed = {f"{name}-0.dist-info/METADATA": f"Name: {name}\nVersion: 0\n".encode() for name in _PACKAGES}
        self.packages = write_folder(folder / "packages", {**installed, "transformers.py": _TRANSFORMERS.encode()})
        scripts = {
            "llama-cli": "echo 'usage: --model'",
            "llama-quantize": """echo '{"tool": "quantize"}' >> "$STAND_IN_CALLS"; cp "$STAND_IN_Q4" "$2" """,
            "llama-tokenize": """echo "[$(echo $(od -An -v -tu1 "$4") | tr ' ' ,)]" """,
        }
        self.bin = write_folder(
            folder / "bin", {name: f"#!/bin/sh\n{text}\n".encode() for name, text in scripts.items()}
        )
        for program in self.bin.iterdir():
            program.chmod(0o755)


class Maker:
    """The `model` command's work on the stand-ins, in this process, which saves a second a call."""

    def __init__(self, stand_ins, folder, monkeypatch):
        self.stand_ins, self.log = stand_ins, folder / "calls.jsonl"
        self.flags = [*stand_ins.project.flags, "--bin-dir", stand_ins.bin]
        self.log.touch()
        monkeypatch.syspath_prepend(stand_ins.packages)
        monkeypatch.setenv("PYTHONPATH", str(stand_ins.packages))
        monkeypatch.setenv("STAND_IN_CALLS", str(self.log))
        monkeypatch.setenv("STAND_IN_F16", str(stand_ins.f16))
        monkeypatch.setenv("STAND_IN_Q4", str(stand_ins.q4))
        monkeypatch.setattr("tempfile.tempdir", str(folder))  # where the logs of a failure are left

    def recipe(self, model, *settings):
        project = self.stand_ins.project
        return load_recipe(model=model, pin=project.head, source=project.path, overrides=settings)

    def __call__(self, model, *settings, output=None):
        return make_model(self.recipe(model, f"artifact.bin_dir={self.stand_ins.bin}", *settings), output, SILENT)

    def error(self, model, *settings, **options):
        with pytest.raises(HarnessError) as caught:
            self(model, *settings, **options)
        return caught.value

    @property
    def calls(self):
        return [json.loads(line) for line in self.log.read_text().splitlines()]

    @property
    def tools(self):
        return [call["tool"] for call in self.calls]
