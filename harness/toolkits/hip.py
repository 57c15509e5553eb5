"""AMD's ROCm."""

import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from harness.system import process
from harness.toolkits.base import Commands, Setup, Toolkit


class Hip(Toolkit):
    def compiler_paths(self, language: str, env: Mapping[str, str]) -> Iterator[str]:
        if language == "HIP" and (folder := _hipconfig("-l", env)):
            yield f"{folder}/clang"

    def set_up(self, commands: Commands, env: Mapping[str, str]) -> Setup:
        clang, *args = commands["HIP"]
        added = {"HIPCXX": " ".join([clang, *map(shlex.quote, args)])}
        homes = (home for home in Path(clang).parents if (home / "lib/cmake/hip").is_dir())
        home = next(homes, None) or _hipconfig("-R", env)
        # A distribution's clang knows where its device libraries are, and ROCM_PATH would make it look elsewhere.
        if home and Path(home) not in (Path("/"), Path("/usr")):
            added |= {name: env.get(name, str(home)) for name in ("ROCM_PATH", "HIP_PATH")}
        return Setup(env=added)

    def defaults_to_host_gpus(self, options: Mapping[str, str]) -> bool:
        return True


def _hipconfig(flag: str, env: Mapping[str, str]) -> str | None:
    done = process.run(["hipconfig", flag], env=env, timeout=60)
    return done.last_line if done.ok else None
