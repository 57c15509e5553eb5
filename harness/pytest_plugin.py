"""The pytest fixture `llama_server`: the URL of a verified server."""

from collections.abc import Iterator
from typing import Any

import pytest

import harness


def pytest_addoption(parser: pytest.Parser) -> None:
    about = "the recipe of the llama_server fixture: a shipped name or a YAML file"
    parser.addini("llama_recipe", about, default="cpu")
    parser.getgroup("llama-harness").addoption("--llama-recipe", metavar="RECIPE", help=about)


@pytest.fixture(scope="session")
def llama_recipe(pytestconfig: pytest.Config) -> Any:
    """What `llama_server` starts. Override it to give a `Recipe` or a dictionary."""
    named = pytestconfig.getini("llama_recipe")
    return pytestconfig.getoption("llama_recipe") or harness.load_recipe(named, base=pytestconfig.rootpath)


@pytest.fixture(scope="session")
def llama_server(llama_recipe: Any, pytestconfig: pytest.Config) -> Iterator[str]:
    """The URL of a llama-server that has passed every check. Its record is under logs/."""
    try:
        with harness.serve(llama_recipe, logs=pytestconfig.rootpath / "logs") as url:
            yield url
    except harness.HarnessError as error:
        pytest.fail(f"{error.summary}\n{error.hint}", pytrace=False)
