"""Where this harness was installed from, and the files that it can be installed from again."""

import importlib.metadata
import json
import shlex
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

from harness.backends import BACKENDS
from harness.redaction import hide_logins

NAME = "llama-harness"
_PACKAGE = Path(__file__).resolve().parent.parent
_IS_CHECKOUT = not (_PACKAGE / "recipes").is_dir()
# CMakeLists.txt installs these files in harness/project.
PROJECT = _PACKAGE.parent if _IS_CHECKOUT else _PACKAGE / "project"
GITHUB_WORKFLOW, GITLAB_WORKFLOW = ".github/workflows/cells.yml", ".gitlab-ci.yml"
_BUILD_FILES = ("pyproject.toml", "CMakeLists.txt", "README.md", "constraints.txt", "native/*")
_PROJECT_FILES = (*_BUILD_FILES, "docs/**/*.md", GITHUB_WORKFLOW, GITLAB_WORKFLOW)
# A user's own recipes lie in the same folder of a checkout, and may hold secrets.
_RECIPES = (*BACKENDS, "vulkan-software", "portable")
_SHIPPED = (*(f"{name}.yaml" for name in _RECIPES), "pins/default.yaml", "sets/prose.txt")


def origin() -> str:
    """Return what pip installed the harness from. It is empty if pip kept no note, or if the note holds a login."""
    note = json.loads(importlib.metadata.distribution(NAME).read_text("direct_url.json") or "{}")
    url = str(note.get("url", ""))
    if vcs := note.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    elif url.startswith("file:"):
        path = Path(unquote(urlsplit(url).path))
        url = f"./{path.relative_to(Path.cwd())}" if path.is_relative_to(Path.cwd()) else str(path)
    return url if hide_logins(url) == url else ""


def command_for_extra(name: str) -> str:
    """Return the command that adds an extra's packages to this Python, however the harness was installed."""
    wanted = (each.partition(";") for each in importlib.metadata.requires(NAME) or ())
    packages = [package.strip() for package, _, marker in wanted if f'"{name}"' in marker]
    return shlex.join([sys.executable, "-m", "pip", "install", *packages])


def page(name: str) -> Path:
    """Return a page of the manual, which is installed with the package."""
    return PROJECT / "docs" / name


def source_files() -> dict[str, Path]:
    """Return the files from which pip can build the harness for any platform, by their paths in a checkout."""
    found = {str(path.relative_to(PROJECT)): path for pattern in _PROJECT_FILES for path in PROJECT.glob(pattern)}
    recipes = PROJECT / "recipes" if _IS_CHECKOUT else _PACKAGE / "recipes"
    found |= {f"recipes/{name}": recipes / name for name in _SHIPPED}
    for path in _PACKAGE.rglob("*"):
        parts = path.relative_to(_PACKAGE).parts
        if parts[0] not in ("recipes", "project", "native") and "__pycache__" not in parts:
            found["/".join(("harness", *parts))] = path
    return {name: path for name, path in sorted(found.items()) if path.is_file()}
