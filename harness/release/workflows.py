"""Whole workflows for a user's repository: this project's own CI files, with their matrix and package filled in."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from harness.errors import UsageError
from harness.recipe import shipped
from harness.redaction import hide_logins
from harness.release.cells import cells_of, read_matrix
from harness.release.ci_jobs import check_runners
from harness.system import installation

_PACKAGE_HINT = "Give --package a git URL of llama-harness, or its wheel in this repository."


def workflow_for(system: str, matrix: str | None, package: str | None) -> str:
    """Return one file for `github` or `gitlab`. It lists the cells when it runs, so it outlasts edits of the matrix."""
    here = Path.cwd()
    if (top := next((each for each in (here, *here.parents) if (each / ".git").exists()), here)) != here:
        summary = "the jobs run at the top of the repository, where a name may mean another recipe or pin"
        raise UsageError(summary, f"Run this in {top}.")
    fill_in = _for_github if system == "github" else _for_gitlab
    return fill_in(_as_yaml(_matrix_on_runner(matrix)), _as_yaml(_package_on_runner(package or installation.origin())))


def write_new(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise UsageError(f"{path} exists", "Remove it first, or choose another --output.") from None


def _for_github(matrix: str, package: str) -> str:
    """The triggers of a workflow that starts itself take the place of those of one that is called."""
    called = (installation.PROJECT / installation.GITHUB_WORKFLOW).read_text()
    changes = {
        "${{ inputs.matrix }}": matrix,
        "${{ inputs.package }}": package,
        "inputs.gate": "inputs.pin",
        "secrets.signing-key": "inputs.pin && secrets.LLAMA_HARNESS_SIGNING_KEY || ''",
    }
    triggers = (Path(__file__).parent / "ci/github.yml").read_text()
    return triggers + _replaced(called[called.index("\npermissions:") :], changes)


def _for_gitlab(matrix: str, package: str) -> str:
    changes = {'MATRIX: ""': f"MATRIX: {matrix}", 'PACKAGE: "."': f"PACKAGE: {package}"}
    return _replaced((installation.PROJECT / installation.GITLAB_WORKFLOW).read_text(), changes)


def _replaced(text: str, changes: Mapping[str, str]) -> str:
    """In one pass, so that what was put in is not searched again."""
    return re.sub("|".join(map(re.escape, changes)), lambda found: changes[found[0]], text)


def _as_yaml(text: str) -> str:
    if hide_logins(text) != text:
        hint = "Use a credential helper on the runners."
        raise UsageError(f"{hide_logins(text)} holds a login, which would be written into the workflow", hint)
    # Both services expand what follows a dollar sign, however YAML quotes it.
    if "$" in text or text.startswith("-") or not text.isprintable():
        raise UsageError(f"CI would not take {text!r} as plain text", "Use no $, control character or leading dash.")
    return json.dumps(text, ensure_ascii=False)


def _matrix_on_runner(name: str | None) -> str:
    file = read_matrix(name)
    # A mistake shows now, and no branch is looked up.
    check_runners(cells_of(file, dict.fromkeys(file.branches, "0" * 40)))
    if file.path.resolve() == shipped.RECIPES / "matrices/default.yaml":
        return ""
    return _in_repository(file.path, "Move the matrix there, or run this in the repository that has it.")


def _package_on_runner(package: str) -> str:
    if not package:
        raise UsageError("it is not known where the runners can get llama-harness", _PACKAGE_HINT)
    if "file:/" in package:
        raise UsageError(f"{hide_logins(package)} is only on this machine", _PACKAGE_HINT)
    if re.match(r"(https?|ssh)://", package) and not re.search(r"\.(whl|zip|t?gz)\b", package):
        return f"git+{package}"  # pip would take it for an archive
    is_path = "://" not in package and ("/" in package or package.startswith(".") or package.endswith((".whl", ".gz")))
    return _in_repository(Path(package), _PACKAGE_HINT) if is_path else package


def _in_repository(path: Path, hint: str) -> str:
    """Return the path as a job sees it, from the top of the checkout."""
    top, found = Path.cwd(), path.resolve()
    if not (found.exists() and found.is_relative_to(top)):
        raise UsageError(f"the runners would not find {path}: it is not in {top}", hint)
    return "." if found == top else f"./{found.relative_to(top)}"
