"""Labelled logs from outside the checkout, which `--log-corpus DIR` hands to the tests."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest


@dataclass(frozen=True)
class LabelledLog:
    path: Path
    label: dict

    @property
    def text(self):
        return self.path.read_bytes().decode(errors="replace")


def read_corpus(folders):
    logs = []
    for folder in folders:
        try:
            labels = json.loads((folder / "labels.json").read_text(encoding="utf-8"))
        except (OSError, ValueError) as error:
            raise pytest.UsageError(f"--log-corpus {folder}: cannot read labels.json: {error}") from None
        logs += [LabelledLog(folder.absolute() / label["file"], label) for label in labels]
    return logs
