"""The checks of `doctor`, made before a cold build."""

from pathlib import Path

from harness.backends import BACKENDS
from harness.builds.probe import COMPILERS, failure_class, probe
from harness.builds.toolchain import Toolchain
from harness.errors import PrerequisiteError, StageError
from harness.schema.recipe import Recipe
from harness.schema.results import Reason
from harness.system.progress import Progress


def preflight(recipe: Recipe, toolchain: Toolchain, tree: Path, log: Path, will_run: bool, progress: Progress) -> None:
    backend = BACKENDS[recipe.backend]
    if not (backend.needs and recipe.build.probe):
        return
    with progress.step("Checking the prerequisites"):
        findings = probe(recipe, toolchain, tree, log)
    gaps = [each for each in findings if each.status == "missing"]
    to_build = [gap for gap in gaps if gap.needed_to == "build"]
    to_run = [gap for gap in gaps if gap.needed_to == "run"] if will_run and recipe.expected_offload != "none" else []
    if to_build and to_build[0].name == COMPILERS:
        raise StageError("build-environment", "build", to_build[0].detail, to_build[0].hint)

    # CUDA and HIP builds are long, and their probe has tried a kernel. For the others the run gives the evidence.
    no_device = to_run and not any(each.needed_to == "run" and each.status == "ok" for each in findings)
    if no_device and backend.architecture_options and all(gap.reason is Reason.NO_ARCHITECTURE for gap in to_build):
        hint = f"{to_run[0].hint} To build here for another host, use `llama-harness build`."
        raise StageError(failure_class(to_run[0]), "build", f"{to_run[0].name}: {to_run[0].detail}", hint)
    if to_build:
        summary = "; ".join(f"{gap.name}: {gap.detail}" for gap in to_build)
        raise PrerequisiteError(summary, "; ".join(dict.fromkeys(gap.hint for gap in to_build)))
    for gap in to_run:
        progress.notice(f"The run is likely to fail: {gap.detail}.")
