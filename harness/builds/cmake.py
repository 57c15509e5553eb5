"""Configure and compile, and read back the options that CMake used."""

import difflib
import json
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from harness.backends import BACKENDS, DEVICE_SWITCHES, is_on
from harness.builds.git import build_environment, watcher
from harness.builds.toolchain import Toolchain, backends_of, further_switches
from harness.errors import StageError
from harness.parsers.build_failures import diagnose_build
from harness.parsers.cpu_features import features_in_macros
from harness.schema.build import APP, Compiler
from harness.schema.recipe import Recipe
from harness.schema.results import Citation
from harness.system import host, logfile, process
from harness.system.files import raise_if_full, read_fact
from harness.system.progress import Advance

_APP_TARGET = "llama-app"  # the target `llama` is the library
_STEERS_A_WHEEL = re.compile(r"CMAKE_ARGS$|SKBUILD_")
_CPU_VARIANT = re.compile(r"/(ggml-cpu[\w.-]*)\.dir/.*ggml-cpu\.c\.o")
_REPORTED = re.compile(r"(GGML|LLAMA)_|BUILD_SHARED_LIBS$|CMAKE_((C|CXX|CUDA|HIP)_(FLAGS(_RELEASE)?|ARCHITECTURES))$")


@dataclass(frozen=True)
class Configured:
    options: dict[str, str]
    compilers: dict[str, Compiler]
    programs: tuple[str, ...]
    """The executables that this commit can build."""


@dataclass(frozen=True)
class Project:
    """A build folder. `source` and `build` lie side by side in each, so ccache sees the same relative paths."""

    folder: Path
    recipe: Recipe
    toolchain: Toolchain
    logs: Path

    @property
    def jobs(self) -> int:
        gib = max(backend.gib_per_job for backend in backends_of(self.recipe))
        return self.recipe.build.jobs or job_count(host.usable_cores(), host.usable_memory(), gib)

    def with_variables(self, **variables: str) -> "Project":
        return replace(self, toolchain=replace(self.toolchain, env={**self.toolchain.env, **variables}))

    def configure(self, options: Mapping[str, str]) -> Configured:
        source, log = self.folder / "source", self.logs / "configure.log"
        self.ask_for_reply()
        self.run(self.toolchain.configure_command(source, self.folder / "build", self.with_tools(options)), log)
        return self.read_reply(options, log, source)

    def ask_for_reply(self) -> Path:
        """Have the next configure describe itself through CMake's File API, and return where."""
        from scikit_build_core.file_api.query import stateless_query

        return stateless_query(self.folder / "build")

    def read_reply(self, options: Mapping[str, str], log: Path, source: Path) -> Configured:
        from scikit_build_core.file_api.reply import load_reply_dir

        try:
            reply = load_reply_dir(self.ask_for_reply()).reply
        except (IndexError, ValueError):  # CMake succeeds even if it cannot write its reply
            raise_if_full(self.folder / "build")
            raise
        assert reply.cache_v2
        assert reply.toolchains_v1
        assert reply.cmakefiles_v1
        assert reply.codemodel_v2
        undeclared = [entry.name for entry in reply.cache_v2.entries if entry.type == "UNINITIALIZED"]
        scripts = [source / each.path for each in reply.cmakefiles_v1.inputs if not each.isGenerated]
        ignored = dict.fromkeys(_never_named(undeclared, scripts)) | _ignored_options(log)
        effective = {
            entry.name: entry.value
            for entry in reply.cache_v2.entries
            if entry.name not in ignored
            and (entry.name in options or (entry.type != "INTERNAL" and _REPORTED.match(entry.name)))
        }
        _check_options(self.recipe, effective, ignored)
        compilers = {
            each.language: Compiler(id=found.id, version=found.version, path=str(found.path) if found.path else None)
            for each in reply.toolchains_v1.toolchains
            if (found := each.compiler)
        }
        targets = reply.codemodel_v2.configurations[0].targets
        programs = (APP if each.name == _APP_TARGET else each.name for each in targets if each.type == "EXECUTABLE")
        return Configured(effective, compilers, tuple(sorted(programs)))

    def compile(self, programs: Sequence[str], advance: Advance) -> None:
        targets = [_APP_TARGET if name == APP else name for name in programs]
        args = ["--build", str(self.folder / "build"), "--parallel", str(self.jobs), "--target", *targets]
        self.run([self.toolchain.cmake, *args], self.logs / "build.log", advance)

    def with_tools(self, given: Mapping[str, str]) -> dict[str, str]:
        options = {"CMAKE_MAKE_PROGRAM": str(self.toolchain.ninja)}
        if (ccache := self.toolchain.ccache) and is_on(self.recipe.build.options.get("GGML_CCACHE", "ON")):
            options |= {f"CMAKE_{name}_COMPILER_LAUNCHER": ccache for name in ("C", "CXX", "CUDA", "HIP")}
        return {**options, **given}

    def cpu_features(self) -> dict[str, tuple[str, ...]]:
        """Ask the compiler which extensions each CPU variant uses. In a native build, CMake's options are all OFF."""
        build, found = self.folder / "build", dict[str, tuple[str, ...]]()
        for entry in json.loads(read_fact(build / "compile_commands.json") or "[]"):
            if variant := _CPU_VARIANT.search(entry["command"]):
                words = shlex.split(entry["command"])
                argv = [*words[: min(words.index("-o"), words.index("-c"))], "-dM", "-E", "-x", "c", "/dev/null"]
                done = process.run(argv, env=self.toolchain.env, cwd=build, timeout=60)
                found |= {variant[1]: features_in_macros(done.output)} if done.ok else {}
        return found

    def run(self, argv: process.Argv, log: Path, advance: Advance | None = None, **variables: str) -> None:
        inherited = build_environment(self.toolchain.env, self.folder / "source")
        env = {
            **{name: value for name, value in inherited.items() if not _STEERS_A_WHEEL.match(name)},
            **variables,
            **{name: value for name, value in self.recipe.build.env.items() if name.startswith("GIT_")},
            # Vulkan's shader generator is a project of its own, which looks for Ninja on the PATH.
            "PATH": f"{self.toolchain.env.get('PATH', '')}:{self.toolchain.ninja.parent}",
            "CCACHE_BASEDIR": str(self.folder),
            "CCACHE_SLOPPINESS": "",  # a user's setting may let ccache overlook a changed header
            "NINJA_STATUS": "[step %f/%t] ",
        }
        timeout, watch = self.recipe.build.timeout, watcher(r"(?m)^ *\[step (\d+)/(\d+)\]", advance)
        done = process.run(argv, env=env, cwd=self.folder, timeout=timeout, log=log, watch=watch)
        if done.stopped:
            raise StageError("timeout", "build", f"the build did not end within {timeout} s", "Raise build.timeout.")
        if not done.ok:
            if found := diagnose_build(logfile.from_file(log)):
                raise StageError.from_failure(found, "build")
            raise StageError("build-environment", "build", f"CMake failed: {done.last_line}", f"Read {log.name}.")


def job_count(cores: int, memory_bytes: int, gib_per_job: float) -> int:
    return max(1, min(cores, int(memory_bytes / (gib_per_job * 2**30))))


def _ignored_options(log: Path) -> dict[str, Citation]:
    """Return the options that CMake's log calls unused. CMake reports them only on a folder's first configure."""
    ignored, listing = {}, False
    for number, text in enumerate(log.read_text(errors="replace").split("\n"), start=1):
        name = re.fullmatch(r"\s+(\S+)" if listing else r"\s+(\S+) is deprecated and will be ignored", text)
        if name:
            ignored[name[1]] = Citation(file=log.name, line=number, text=text.strip())
        listing = "Manually-specified variables were not used" in text or (listing and bool(name or not text.strip()))
    return ignored


def _never_named(undeclared: Iterable[str], scripts: Iterable[Path]) -> list[str]:
    """Return the GGML_* options that no CMake file names.

    ggml copies every such variable into its package file, so CMake counts even a misspelt one as used.
    """
    text = "\n".join(re.sub(r"(?m)^\s*#.*", "", read_fact(script)) for script in set(scripts))
    named = set(re.findall(r"\bGGML_\w+", text))
    return [name for name in undeclared if name.startswith("GGML_") and name not in named]


def _check_options(recipe: Recipe, effective: Mapping[str, str], ignored: Mapping[str, Citation | None]) -> None:
    switch = BACKENDS[recipe.backend].switch
    wanted = {**({switch: "ON"} if BACKENDS[recipe.backend].has_devices else {}), **further_switches(recipe)}
    wanted |= recipe.build.options
    if unused := [name for name in wanted if name in ignored]:
        summary = f"CMake ignored {', '.join(unused)}: this commit does not use it with these settings"
        close = difflib.get_close_matches(unused[0].upper(), effective, 1, 0.8)
        hint = "Remove it from build.options" + (f", or did you mean {close[0]}." if close else ".")
        raise StageError("build-environment", "build", summary, hint, filter(None, map(ignored.get, unused)))
    wanted |= {name: "OFF" for name in DEVICE_SWITCHES if name not in wanted and name in effective}
    for name, value in wanted.items():
        if not _same(value, effective.get(name)):
            summary = f"CMake set {name} to {effective.get(name)!r}, not to {value!r}"
            hint = "The project or a toolchain file overrides it. Read configure.log, and change build.options."
            raise StageError("build-environment", "build", summary, hint)


def _same(wanted: str, found: str | None) -> bool:
    if found is None:
        return False
    if found.upper() in {"ON", "OFF", "TRUE", "FALSE"}:
        return is_on(wanted) == is_on(found)
    # CMake makes paths absolute, and normalises them.
    return found == wanted.strip() or (found.startswith("/") and Path(found).name == Path(wanted).name)
