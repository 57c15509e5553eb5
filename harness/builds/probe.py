"""Check a backend's prerequisites before a long build, by compiling and running a small program."""

import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from harness.backends import BACKENDS, Backend, Need, is_on
from harness.builds.toolchain import Toolchain, cmake_options, named_architectures, targets_this_hosts_gpus
from harness.checks.placement.expectations import only_software
from harness.errors import PrerequisiteError, StageError
from harness.parsers.build_failures import diagnose_build
from harness.schema.printed import Finding
from harness.schema.recipe import Recipe
from harness.schema.results import FailureClass, Reason
from harness.schema.settings import RunSettings
from harness.system import environment, host, logfile, process
from harness.system.files import read_fact
from harness.system.progress import Progress
from harness.toolkits import toolkit_for

_PROJECT = Path(__file__).parent / "probes"
_SECONDS = 300
_COMPILER_ERROR = re.compile(r"^.*\b(?:error|fatal) *: .+", re.MULTILINE)
_NO_CODE = re.compile(r"kernel image|invalid device function|PTX|NoBinaryForGpu|code object")

COMPILERS, _ARCHITECTURES = "the C and C++ compilers", "GPU architectures"


def probe(recipe: Recipe, toolchain: Toolchain, tree: Path | None, log: Path | None = None) -> list[Finding]:
    """Check the prerequisites of the commit in `tree`, or those of the default pin if `tree` is `None`."""
    backend, options = BACKENDS[recipe.backend], cmake_options(recipe, toolchain)
    needs = [need for need in backend.needs if _applies(need, backend, options, tree)]
    native = targets_this_hosts_gpus(recipe, toolchain)
    no_gpu = native and not any(Path(node).exists() for node in backend.device_nodes)
    with tempfile.TemporaryDirectory(prefix="llama-harness-") as name:
        folder = Path(name)
        log = log or folder / "probe.log"
        (folder / "needs.cmake").write_text("".join(f"{need.test}\nreport({n})\n" for n, need in enumerate(needs)))
        defines = _with_architectures({**options, "PROBE_BACKEND": backend.name}, backend, native, no_gpu)
        configure = toolchain.configure_command(_PROJECT, folder, defines)
        said = process.run(configure, env=toolchain.env, timeout=_SECONDS, log=log).output
        findings = list(_tool_findings(said, needs, toolchain, log))
        if no_gpu:
            findings.append(_no_gpu(backend))
        if not backend.has_devices:
            return [*findings, Finding(name="device", needed_to="run", status="ok", detail="the CPU")]
        if "probe: languages" in said:
            done = process.run([toolchain.cmake, "--build", folder], env=toolchain.env, timeout=_SECONDS, log=log)
            if (folder / "devices").exists():
                return [*findings, *_device_findings(folder / "devices", recipe, log)]
            if backend.architecture_options and not done.ok and all(each.status == "ok" for each in findings):
                findings.append(_from_log(_ARCHITECTURES, log, Reason.NO_ARCHITECTURE))
        detail = "the program that lists devices could not be built"
        return [*findings, Finding(name="device", needed_to="run", status="unknown", detail=detail)]


def preflight(recipe: Recipe, toolchain: Toolchain, tree: Path, log: Path, will_run: bool, progress: Progress) -> None:
    """Make the checks of `doctor` before a cold build."""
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


def failure_class(finding: Finding) -> FailureClass:
    """Return the class of failure that a run would have without this prerequisite."""
    return "runtime-environment" if finding.reason is Reason.NO_DRIVER_LIBRARY else "device"


def _applies(need: Need, backend: Backend, options: Mapping[str, str], tree: Path | None) -> bool:
    if not is_on(options.get(need.option, "ON")):
        return False
    if tree is None or not need.mark:
        return True
    return any(need.mark in read_fact(path) for path in (tree / f"ggml/src/ggml-{backend.name}").glob("*.*"))


def _with_architectures(defines: dict[str, str], backend: Backend, native: bool, no_gpu: bool) -> dict[str, str]:
    """Add the architectures that llama.cpp would choose. Without a GPU, an example lets the probe continue."""
    if not backend.architecture_options:
        return defines
    named = named_architectures(backend, defines)
    if no_gpu:
        named = backend.example_architecture
    elif native:
        named = toolkit_for(backend.name).native_architecture or named
    return defines | ({backend.architecture_options[-1]: named} if named else {})


def _tool_findings(said: str, needs: list[Need], toolchain: Toolchain, log: Path) -> Iterator[Finding]:
    if "probe: compilers" not in said:
        yield _from_log(COMPILERS, log)
        return
    yield Finding(name=COMPILERS, needed_to="build", status="ok", detail=str(toolchain.compilers["CXX"]))
    for language in toolchain.compilers.keys() - {"C", "CXX"}:
        name, path = f"the {language} compiler", str(toolchain.compilers[language])
        if "probe: languages" not in said:
            yield _from_log(name, log)
            return
        yield Finding(name=name, needed_to="build", status="ok", detail=path)
    for number, need in enumerate(needs):
        if f"probe: found {number}\n" in said:
            yield Finding(name=need.name, needed_to="build", status="ok")
        else:
            yield _build_gap(need.name, "not found", host.advice_for_os(need.advice))


def _from_log(name: str, log: Path, reason: Reason | None = None) -> Finding:
    failure = diagnose_build(logfile.from_file(log))
    detail, hint = (failure.summary, failure.hint) if failure else ("it does not work", "Try it on a small file.")
    # Where CMake says only that its test of the compiler failed, the compiler's own words come further down.
    is_vague = failure is None or failure.reason in (Reason.UNKNOWN_BUILD_ERROR, Reason.BROKEN_COMPILER)
    if is_vague and (said := _COMPILER_ERROR.search(read_fact(log))):
        detail = f"it does not work: {' '.join(said[0].split())[:300]}"
        hint = "Try it on a small file, with the same flags."
    return _build_gap(name, detail, hint, reason)


def _no_gpu(backend: Backend) -> Finding:
    setting = f"build.options.{backend.architecture_options[0]}={backend.example_architecture}"
    detail = "none are named, and this host has no such GPU to take them from"
    return _build_gap(_ARCHITECTURES, detail, f"Name the cards to build for: --set {setting}", Reason.NO_ARCHITECTURE)


def _build_gap(name: str, detail: str, hint: str, reason: Reason | None = None) -> Finding:
    return Finding(name=name, needed_to="build", status="missing", detail=detail, hint=hint, reason=reason)


def _device_findings(program: Path, recipe: Recipe, log: Path) -> list[Finding]:
    env = environment.for_backend(recipe.backend, recipe.run.env)
    done = process.run([program], env=env, timeout=_SECONDS, log=log)
    if not done.ok:
        return [Finding(name="device", needed_to="run", status="unknown", detail=f"the probe failed: {done.last_line}")]
    return judge_devices(done.output, recipe)


def judge_devices(output: str, recipe: Recipe) -> list[Finding]:
    """Read the probe's output. Each line has gpu, software, unused, broken or error, then a name and a detail."""
    backend = BACKENDS[recipe.backend]
    rows = re.findall(r"^(gpu|software|unused|broken|error)\t(.*)\t(.*)$", output, re.MULTILINE)
    usable = {"gpu", "software"} if recipe.expect.software_device else {"gpu"}
    if _names_devices(recipe.run):  # which may be an integrated GPU beside a card
        usable.add("unused")

    def gap(name: str, detail: str, hint: str = backend.no_device_hint) -> Finding:
        return Finding(name=name, needed_to="run", status="missing", detail=detail, hint=hint)

    findings = [Finding(name="device", needed_to="run", status="ok", detail=row[1]) for row in rows if row[0] in usable]
    for kind, text, more in rows:
        if kind == "broken" and not _NO_CODE.search(more):
            findings.append(gap("device", f"{text} cannot be used: {more}", "See whether another job holds it."))
        elif kind == "broken":
            hint = f"Name this card's architecture in {backend.architecture_options[0]}, and update the driver."
            findings.append(gap("device", f"{text} cannot run the build's code: {more}", hint))
        elif kind == "error":
            findings.append(toolkit_for(backend.name).explain_driver_error(text, more) or gap("driver", text))
    count, least = sum(row[0] in usable for row in rows), recipe.expect.min_devices or 0
    if 0 < count < least:
        findings.append(gap("devices", f"{count} can be used, and expect.min_devices is {least}"))
    software = ", ".join(row[1] for row in rows if row[0] == "software")
    return findings or [gap("device", only_software(software) if software else f"no {backend.name} device was found")]


def _names_devices(run: RunSettings) -> bool:
    return bool(run.devices or {"-dev", "--device"} & set(run.args) or "LLAMA_ARG_DEVICE" in run.env)
