"""The tools and the CMake options that a build will use, found and identified before it starts."""

import glob
import os
import platform
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

import ninja

from harness.backends import BACKENDS, DEVICE_SWITCHES, FURTHER_SWITCHES, Backend, Compiler
from harness.errors import PrerequisiteError
from harness.schema.recipe import Recipe
from harness.system import environment, host, process
from harness.toolkits import Toolkit, toolkit_for

_BUILD_VARIABLES = (
    *("CC", "CXX", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"),
    *("LIBRARY_PATH", "CMAKE_PREFIX_PATH", "CMAKE_TOOLCHAIN_FILE", "PKG_CONFIG_PATH", "SOURCE_DATE_EPOCH"),
)


@dataclass(frozen=True)
class Toolchain:
    cmake: Path
    ninja: Path
    ccache: str | None
    compilers: Mapping[str, Path]
    env: Mapping[str, str]
    options: Mapping[str, str]
    """What CMake must be told to find the toolkit."""
    library_folders: tuple[Path, ...]
    """The toolkit's libraries, which the system's loader may not know of."""
    identity: Mapping[str, str]
    """The tool versions and variables that affect the result. They are part of a cached build's key."""

    def configure_command(self, source: Path, build: Path, options: Mapping[str, str]) -> process.Argv:
        defines = (f"-D{name}={value}" for name, value in {"CMAKE_MAKE_PROGRAM": self.ninja, **options}.items())
        return [self.cmake, "-S", source, "-B", build, "-G", "Ninja", *defines]


def backends_of(recipe: Recipe) -> list[Backend]:
    """Return the backends that are built. The recipe's own is last, so that its choices win."""
    further = (name for name in dict.fromkeys(recipe.build.backends) if name in BACKENDS and name != recipe.backend)
    return [BACKENDS[name] for name in (*further, recipe.backend)]


def find_toolchain(recipe: Recipe) -> Toolchain:
    env, options = dict(recipe.build.env), dict[str, str]()
    commands, folders = dict[str, list[str]](), list[Path]()
    # A backend with compilers of its own, as SYCL has, needs them for the whole build.
    for backend in sorted(backends_of(recipe), key=lambda each: each.setup_script is not None):
        if platform.system() not in backend.systems:
            where = " or ".join(backend.systems).replace("Darwin", "macOS")
            raise PrerequisiteError(f"{backend.name} builds only on {where}", "Use such a host, or another backend")
        env, toolkit = environment.for_backend(backend.name, env), toolkit_for(backend.name)
        commands |= {each.language: _find(each, toolkit, recipe.build.options, env) for each in backend.compilers}
        setup = toolkit.set_up(commands, env)
        env, options, folders = {**env, **setup.env}, {**options, **setup.options}, [*folders, *setup.library_folders]
    of_backends = (name for backend in backends_of(recipe) for name in backend.build_variables)
    variables = (*_BUILD_VARIABLES, *of_backends, *recipe.build.env)
    cmake = distribution("cmake")  # importing it would list its thousands of files
    return Toolchain(
        cmake=Path(str(cmake.locate_file("cmake/data/bin/cmake"))).resolve(),
        ninja=Path(ninja.BIN_DIR) / "ninja",
        ccache=shutil.which("ccache", path=env.get("PATH")),
        compilers={language: Path(command[0]) for language, command in commands.items()},
        env=env,
        options=options,
        library_folders=tuple(folders),
        identity={
            **{f"${name}": env[name] for name in variables if name in env},
            **{language: _identify(command, env) for language, command in commands.items()},
            "cmake": cmake.version,
            "system": f"{platform.system()} {platform.machine()}",
        },
    )


def _find(compiler: Compiler, toolkit: Toolkit, options: Mapping[str, str], env: Mapping[str, str]) -> list[str]:
    """Return the compiler command that CMake will use. CC may hold arguments, as in `ccache gcc`."""
    chosen = options.get(f"CMAKE_{compiler.language}_COMPILER") or env.get(compiler.variable)
    for program, *args in _as_commands(chosen) if chosen else _candidates(compiler, toolkit, {**env, **options}):
        if path := shutil.which(program, path=env.get("PATH")):
            return [path, *args]
    name = chosen or next(iter(compiler.names), f"for {compiler.language}")
    raise PrerequisiteError(f"the compiler {name} was not found", host.advice_for_os(compiler.advice))


def _as_commands(chosen: str) -> Iterator[list[str]]:
    yield [chosen]
    with suppress(ValueError):  # an unclosed quote
        yield shlex.split(chosen) or [chosen]


def _candidates(compiler: Compiler, toolkit: Toolkit, settings: Mapping[str, str]) -> Iterator[list[str]]:
    named = [settings[name] for name in compiler.home_variables if settings.get(name)]
    yield from ([f"{home}/{path}"] for home in named for path in compiler.in_home)
    yield from ([name] for name in compiler.names)
    yield from ([path] for path in toolkit.compiler_paths(compiler.language, settings))
    for pattern in compiler.homes:
        newest_first = sorted(glob.glob(pattern), key=_version, reverse=True)  # noqa: PTH207
        yield from ([f"{home}/{path}"] for home in newest_first for path in compiler.in_home)


def _version(name: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", name)]


def _identify(command: list[str], env: Mapping[str, str]) -> str:
    version = process.run([*command, "--version"], env={**env, "LC_ALL": "C"}, timeout=60).output
    return f"{os.path.realpath(command[0])}\n{version.strip()}"


def cmake_options(recipe: Recipe, toolchain: Toolchain) -> dict[str, str]:
    backend = BACKENDS[recipe.backend]
    own_folder = "@loader_path" if platform.system() == "Darwin" else "$ORIGIN"
    return {
        "CMAKE_BUILD_TYPE": "Release",
        # Defaults differ by platform and by commit, so no switch is left to its default.
        **dict.fromkeys((*DEVICE_SWITCHES, "GGML_BLAS", "GGML_BACKEND_DL"), "OFF"),
        backend.switch: "ON",
        "GGML_NATIVE": "ON",
        # The build downloads nothing.
        "LLAMA_USE_PREBUILT_UI": "OFF",
        "LLAMA_BUILD_UI": "OFF",
        "LLAMA_CURL": "OFF",
        "FETCHCONTENT_FULLY_DISCONNECTED": "ON",
        # bin/ finds its own libraries wherever it is copied, and a toolkit's where they are.
        "CMAKE_BUILD_WITH_INSTALL_RPATH": "ON",
        "CMAKE_INSTALL_RPATH": ";".join([own_folder, *map(str, toolchain.library_folders)]),
        "CMAKE_INSTALL_RPATH_USE_LINK_PATH": "ON",
        # Generated sources then hold no absolute path, and ccache can share their objects between folders.
        "CMAKE_UNITY_BUILD_RELOCATABLE": "ON",
        **{name: value for each in backends_of(recipe) for name, value in each.options.items()},
        **further_switches(recipe),
        **toolchain.options,
        **recipe.build.options,
    }


def further_switches(recipe: Recipe) -> dict[str, str]:
    """Each backend becomes a library that is loaded at the start, so a host without its driver can still run."""
    switches = {FURTHER_SWITCHES[name]: "ON" for name in recipe.build.backends}
    return switches and {**switches, "GGML_BACKEND_DL": "ON", "GGML_NATIVE": "OFF"}


def named_architectures(backend: Backend, options: Mapping[str, str]) -> str | None:
    keys = backend.architecture_options
    return next(filter(None, map(options.get, (*keys[-1:], *keys))), None)


def targets_this_hosts_gpus(recipe: Recipe, toolchain: Toolchain) -> bool:
    """Whether llama.cpp's CMake files will take the architectures from the GPUs that they find."""
    options = cmake_options(recipe, toolchain)
    if named := named_architectures(BACKENDS[recipe.backend], options):
        return "native" in named
    return toolkit_for(recipe.backend).defaults_to_host_gpus(options)
