import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.command import Harness
from tests.support.project import Project
from tests.support.stand_ins import StandIns

settings.register_profile(
    "seeded", derandomize=True, max_examples=150, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Tests reach no git host: a pin's URL gives way to its sdist.
os.environ["GIT_ALLOW_PROTOCOL"] = "file"


@pytest.fixture(autouse=True)
def own_cache(request, tmp_path, monkeypatch):
    """Quick tests get an empty cache. Real tests share the user's, since a build takes minutes."""
    if not (request.node.get_closest_marker("real") or request.node.get_closest_marker("long")):
        monkeypatch.setenv("LLAMA_HARNESS_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("LLAMA_HARNESS_LOCK", str(tmp_path.parent / "lock"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def harness(tmp_path):
    return Harness(tmp_path)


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
def stand_ins(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    return StandIns(shared / "stand-ins").build()


@pytest.fixture
def runnable_project(project, stand_ins):
    """The tiny project, at a commit that builds the stand-ins."""
    project.commit(stand_ins.sources())
    return project
