"""Describe a matrix's cells as jobs for GitHub Actions and GitLab."""

import shlex
from collections.abc import Sequence
from typing import Any

from harness.recipe.cells import Cell

_HOSTED = {"metal": "macos-latest"}
_GITLAB_HOSTED = {"metal": ["saas-macos-medium-m1"]}
_GITLAB_IMAGES = {"metal": "macos-15-xcode-16"}
_HARNESS = ".venv/bin/llama-harness"


def _builds_only(cell: Cell) -> bool:
    """Whether the cell needs a GPU, but goes to a hosted runner, which has none."""
    return cell.needs_gpu and not cell.traits.labels


def _title(cell: Cell) -> str:
    return f"{cell.id} (build only)" if _builds_only(cell) else cell.id


def for_github(cells: Sequence[Cell], at: str) -> dict[str, Any]:
    """Return the value of a job's `strategy.matrix`."""
    jobs = [
        {
            "id": cell.id,
            "title": _title(cell),
            "runner": list(cell.traits.labels) or [_HOSTED.get(cell.recipe.backend, "ubuntu-latest")],
            "hosted": not cell.traits.labels,
            "image": cell.traits.image or "",
            "backend": cell.recipe.backend,
            "required": cell.traits.required,
            "build_only": _builds_only(cell),
            "at": at,
        }
        for cell in cells
    ]
    return {"include": jobs}


def for_gitlab(cells: Sequence[Cell], args: Sequence[str], gating: bool) -> dict[str, Any]:
    """Return a child pipeline. `args` name the matrix and fix its commits."""
    pipeline: dict[str, Any] = {
        "workflow": {"rules": [{"when": "always"}]},
        "stages": ["cells", "report"],
        "variables": {
            "LLAMA_HARNESS_CACHE": "$CI_PROJECT_DIR/.cache/harness",
            "CCACHE_DIR": "$CI_PROJECT_DIR/.cache/ccache",
        },
        "default": {"image": "python:3.12"},
    }
    for cell in cells:
        flags = ["--only", cell.id, *(["--build-only"] if _builds_only(cell) else ())]
        tags = list(cell.traits.labels) or _GITLAB_HOSTED.get(cell.recipe.backend)
        needs_packages = not tags
        image = cell.traits.image or (None if cell.traits.labels else _GITLAB_IMAGES.get(cell.recipe.backend))
        pipeline[_title(cell)] = {
            "stage": "cells",
            **({"tags": tags} if tags else {}),
            **({"image": image} if image else {}),
            "allow_failure": not cell.traits.required,
            "cache": {"key": f"ccache-{cell.id}", "paths": [".cache/ccache"], "when": "always"},
            "before_script": [*([".ci/run --packages"] if needs_packages else ()), "make setup"],
            "script": [shlex.join([_HARNESS, "matrix", *args, *flags])],
            "artifacts": {"when": "always", "paths": ["logs"]},
        }
    reports = [f"{_HARNESS} report --output report.{suffix}" for suffix in ("html", "xml")]
    pipeline["gate" if gating else "report"] = {
        "stage": "report",
        "when": "always",
        "before_script": ["make setup"],
        "script": [*reports, *([shlex.join([_HARNESS, "gate", *args])] if gating else ())],
        "artifacts": {"when": "always", "paths": ["logs", "report.html"], "reports": {"junit": "report.xml"}},
    }
    return pipeline
