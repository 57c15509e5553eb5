"""Describe a matrix's cells as jobs for GitHub Actions and GitLab. The jobs need nothing from the repository."""

import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.backends import BACKENDS
from harness.errors import UsageError
from harness.release.cells import Cell

_HOSTED = {"metal": "macos-latest"}
_GITLAB_HOSTED = {"metal": ["saas-macos-medium-m1"]}
_GITLAB_IMAGES = {"metal": "macos-15-xcode-16"}
_PYTHON_IMAGE = "python:3.12"
_PACKAGES = ("build-essential", "ca-certificates", "ccache", "git", "python3", "python3-venv")
_MINUTES_TO_RUN = 120
_GITHUB_HOSTED_MINUTES, _GITHUB_MINUTES = 6 * 60, 5 * 24 * 60
_PRIVATE_KEY = "LLAMA_HARNESS_SIGNING_KEY"
_SIGN, _TRUST = (
    f""" ${{{name}:+{flag} <(printf '%s\\n' "${name}")}}"""
    for flag, name in (("--key", _PRIVATE_KEY), ("--trust", "LLAMA_HARNESS_PUBLIC_KEY"))
)


def check_runners(cells: Sequence[Cell]) -> None:
    """A job claims to be its cell's machine, which a hosted runner is not."""
    for cell in cells:
        if cell.name and not cell.traits.labels:
            hint = "Give it the `labels` of that machine's runner."
            raise UsageError(f"{cell.id} stands for one machine, but would go to any hosted runner", hint)


def _builds_only(cell: Cell) -> bool:
    """Whether the cell needs a GPU, but goes to a hosted runner, which has none."""
    return cell.needs_gpu and not cell.traits.labels


def _is_disposable(cell: Cell) -> bool:
    """Whether the job's system is thrown away afterwards. A user's own machine is never changed."""
    return bool(cell.traits.image or not cell.traits.labels)


def _title(cell: Cell) -> str:
    return f"{cell.id} (build only)" if _builds_only(cell) else cell.id


def _minutes(cell: Cell) -> int:
    sides = 2 if cell.recipe.compare and cell.recipe.compare.against else 1
    return sides * (math.ceil(cell.recipe.build.timeout / 60) + _MINUTES_TO_RUN)


def _script(name: str, **variables: str) -> str:
    settings = "".join(f"{key}={shlex.quote(value)}\n" for key, value in variables.items())
    return settings + (Path(__file__).parent / f"ci/{name}.sh").read_text()


def _system_packages(cell: Cell) -> str:
    names = (*_PACKAGES, *BACKENDS[cell.recipe.backend].debian_packages)
    return _script("packages", packages=" ".join(names)) if _is_disposable(cell) else ""


def _container(cell: Cell) -> dict[str, str] | str:
    if not cell.traits.image:
        return ""
    has_gpu = cell.needs_gpu and not _builds_only(cell)
    options = cell.traits.image_options or " ".join(BACKENDS[cell.recipe.backend].container_options if has_gpu else ())
    return {"image": cell.traits.image, **({"options": options} if options else {})}


def for_github(cells: Sequence[Cell], at: str, package: str) -> dict[str, Any]:
    """Return the value of a job's `strategy.matrix`. `package` is what pip installs the harness from."""
    jobs = [
        {
            "id": cell.id,
            "title": _title(cell),
            "runner": list(cell.traits.labels) or [_HOSTED.get(cell.recipe.backend, "ubuntu-latest")],
            "hosted": not cell.traits.labels,
            "image": cell.traits.image or "",
            "container": _container(cell),
            "timeout": min(_minutes(cell), _GITHUB_MINUTES if cell.traits.labels else _GITHUB_HOSTED_MINUTES),
            "prepare": _system_packages(cell),
            "install": _script("install", package=package),
            "backend": cell.recipe.backend,
            "required": cell.traits.required,
            "build_only": _builds_only(cell),
            "at": at,
        }
        for cell in cells
    ]
    return {"include": jobs}


def for_gitlab(cells: Sequence[Cell], args: Sequence[str], gating: bool, package: str) -> dict[str, Any]:
    """Return a child pipeline. `args` name the matrix and fix its commits."""
    install = _script("install", package=package)
    report = ["llama-harness", "report", *(args if gating else ())]
    sign, trust = (_SIGN, _TRUST) if gating else ("", "")
    reports = [shlex.join([*report, f"--output=report.{suffix}"]) + trust for suffix in ("html", "xml")]
    return {
        "workflow": {"rules": [{"when": "always"}]},
        "stages": ["cells", "report"],
        **{_title(cell): _gitlab_job(cell, args, install, sign) for cell in cells},
        "gate" if gating else "report": {
            "stage": "report",
            "when": "always",
            "image": _PYTHON_IMAGE,
            "before_script": [install],
            "script": [*reports, *([shlex.join(["llama-harness", "gate", *args]) + trust] if gating else ())],
            "artifacts": {"when": "always", "paths": ["logs", "report.html"], "reports": {"junit": "report.xml"}},
        },
    }


def _gitlab_job(cell: Cell, args: Sequence[str], install: str, sign: str) -> dict[str, Any]:
    backend, labels = cell.recipe.backend, list(cell.traits.labels)
    flags = ["--only", cell.id, *(["--build-only"] if _builds_only(cell) else ())]
    job = {
        "stage": "cells",
        "tags": labels or _GITLAB_HOSTED.get(backend),
        "image": cell.traits.image or (None if labels else _GITLAB_IMAGES.get(backend, _PYTHON_IMAGE)),
        # Without a paid tier, no runner would ever take the job.
        "rules": [{"if": "$LLAMA_HARNESS_HOSTED_MACOS"}] if backend in _GITLAB_HOSTED and not labels else None,
        "timeout": f"{_minutes(cell)} minutes",
        "allow_failure": not cell.traits.required,
        "before_script": list(filter(None, [_system_packages(cell), install])),
        "script": [shlex.join(["env", "-u", _PRIVATE_KEY, "llama-harness", "matrix", *args, *flags]) + sign],
        "artifacts": {"when": "always", "paths": ["logs"]},
    }
    if _is_disposable(cell):  # otherwise the machine keeps its own caches
        job["variables"] = {"CCACHE_DIR": "$CI_PROJECT_DIR/.cache/ccache"}
        job["cache"] = {"key": f"ccache-{cell.id}", "paths": [".cache/ccache"], "when": "always"}
    return {key: value for key, value in job.items() if value is not None}
