"""The CMake options for a recipe."""

import platform
from collections.abc import Mapping

from harness.backends import BACKENDS, DEVICE_SWITCHES, FURTHER_SWITCHES, Backend
from harness.builds.toolchain import Toolchain, backends_of
from harness.schema.recipe import Recipe
from harness.toolkits.table import toolkit_for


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
