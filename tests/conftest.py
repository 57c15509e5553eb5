import os
import shutil
import sys
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.command import Harness
from tests.support.corpus import read_corpus
from tests.support.project import Project
from tests.support.stand_ins import StandIns, ask_for_no_arithmetic
from tests.support.warm_start import WarmStarts

settings.register_profile(
    "seeded", derandomize=True, max_examples=150, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Tests reach no git host: a pin's URL gives way to its sdist.
os.environ["GIT_ALLOW_PROTOCOL"] = "file"

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # numpy's idle threads would spin

# The tests start the command hundreds of times. Without cached bytecode, each start compiles the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# Seconds for one test with its fixtures, which may have to build llama.cpp. pyproject.toml has the quick tests' limit.
TIME_LIMITS = {"long": 4 * 3600, "real": 3600}


def is_quick(test):
    return not any(map(test.get_closest_marker, TIME_LIMITS))


def pytest_addoption(parser):
    parser.addoption("--cold-starts", action="store_true", help="start Python anew for each run of the command")
    parser.addoption(
        "--log-corpus",
        action="append",
        default=[],
        type=Path,
        metavar="DIR",
        help="also test `explain` on the logs that DIR/labels.json lists; may be repeated",
    )


def pytest_configure(config):
    config.labelled_logs = read_corpus(config.getoption("--log-corpus"))


def pytest_collection_modifyitems(items):
    for item in items:
        limits = [seconds for marker, seconds in TIME_LIMITS.items() if item.get_closest_marker(marker)]
        if limits and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(max(limits)))


def pytest_generate_tests(metafunc):
    if "labelled_log" in metafunc.fixturenames:
        absent = pytest.param(None, id="none", marks=pytest.mark.skip(reason="no --log-corpus was given"))
        logs = [pytest.param(log, id=log.path.name) for log in metafunc.config.labelled_logs]
        metafunc.parametrize("labelled_log", logs or [absent])


@pytest.fixture(scope="session")
def common_tmp_path(tmp_path_factory):
    """The temporary folder that all workers of this pytest run share."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(autouse=True)
def own_cache(request, tmp_path, monkeypatch, common_tmp_path):
    """Quick tests get a cache of their own and none of the user's settings. Real tests share the user's cache."""
    if is_quick(request.node):
        monkeypatch.setenv("LLAMA_HARNESS_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("LLAMA_HARNESS_LOCK", str(tmp_path.parent / "lock"))
        (home := common_tmp_path / "home").mkdir(exist_ok=True)
        monkeypatch.setenv("HOME", str(home))
        for name in ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"):
            monkeypatch.delenv(name, raising=False)
        if "stand_ins" in request.fixturenames or "stand_in" in request.fixturenames:
            shutil.copytree(request.getfixturevalue("cached_canary"), tmp_path / "cache/canary")
            ask_for_no_arithmetic(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def cached_canary(tmp_path_factory):
    """A cache's `canary` folder. Tests that run a stand-in start with a copy: writing it takes a third of a run."""
    folder = tmp_path_factory.mktemp("cached-canary")
    Harness(folder)("model", "canary", env={"LLAMA_HARNESS_CACHE": str(folder)}, code=0)
    return folder / "canary"


@pytest.fixture(scope="session")
def warm_starts(request):
    if sys.platform != "linux" or request.config.getoption("--cold-starts"):
        yield None
        return
    with closing(WarmStarts()) as starts:
        yield starts


@pytest.fixture
def harness(request, tmp_path, warm_starts):
    return Harness(tmp_path, warm_starts=warm_starts if is_quick(request.node) else None)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "upstream")


@pytest.fixture(scope="session")
def canary(tmp_path_factory):
    from harness.models.canary import write_canary

    path = tmp_path_factory.mktemp("canary") / "canary.gguf"
    write_canary(path)
    return path


@pytest.fixture(scope="session")
def stand_ins(common_tmp_path):
    return StandIns(common_tmp_path / "stand-ins").build()


@pytest.fixture
def runnable_project(project, stand_ins):
    """The tiny project, at a commit that builds the stand-ins."""
    project.commit(stand_ins.sources())
    return project
