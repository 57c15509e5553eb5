"""What this host can build and run."""

import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from harness.builds.probe import probe
from harness.builds.source import tree_for
from harness.builds.toolchain import find_toolchain
from harness.errors import PrerequisiteError
from harness.schema.printed import Diagnosis, Finding, Readiness
from harness.schema.recipe import Recipe
from harness.system import host

_GIT = {
    "debian": "sudo apt-get install git",
    "fedora": "sudo dnf install git",
    "arch": "sudo pacman -S git",
    "macos": "xcode-select --install",
    "any": "Install git",
}


def diagnose(recipes: Sequence[Recipe]) -> Diagnosis:
    with ThreadPoolExecutor() as pool:
        return Diagnosis(host=host.describe(), recipes=tuple(pool.map(readiness_of, recipes)))


def readiness_of(recipe: Recipe) -> Readiness:
    findings = _findings(recipe)
    to_run = {each.status for each in findings if each.needed_to == "run"} - {"unknown"}
    return Readiness(
        recipe=recipe.name,
        backend=recipe.backend,
        can_build=all(each.status == "ok" for each in findings if each.needed_to == "build"),
        can_run=to_run == {"ok"} if to_run else None,
        findings=tuple(findings),
    )


def _findings(recipe: Recipe) -> list[Finding]:
    findings = [] if shutil.which("git") else [_missing("git", "not found", host.advice_for_os(_GIT))]
    try:
        toolchain = find_toolchain(recipe)
    except PrerequisiteError as error:
        return [*findings, _missing("toolchain", error.summary, error.hint)]
    tree = tree_for(recipe.source.commit)
    return [*findings, *probe(recipe, toolchain, tree if tree.exists() else None)]


def _missing(name: str, detail: str, hint: str) -> Finding:
    return Finding(name=name, needed_to="build", status="missing", detail=detail, hint=hint)
