"""Send the requests to a server that someone else started, and examine its process if it is on this host."""

from dataclasses import dataclass, replace
from pathlib import Path

from harness.checks.server import adapters, identity, placement, requests
from harness.models.gguf_file import Model, open_model
from harness.observers.gpu_memory import read_driver
from harness.observers.listener import Listener, find_listener
from harness.schema.build import SERVER
from harness.schema.observation import Observation
from harness.schema.server_observations import Adapter, Adapters
from harness.steps.base import Parts
from harness.steps.observe import about_model
from harness.steps.server.log_tie import observe_tie
from harness.steps.server.requests import ask_adapters, ask_identity, requests_for_answers
from harness.steps.server.session import Requests, Session, send
from harness.steps.server.start import await_health, failed_request


def check_running(session: Session, log: Path | None) -> Parts:
    server = _RunningServer(session, log)
    for _ in send(session.folder, server.requests(), failed_request):
        yield server.session.model.identity if server.session.model else None
    if server.session.model:
        server.session.model.check_unchanged()


@dataclass
class _RunningServer:
    session: Session
    """If the user gave no model, this gets the server's own file once that is known."""
    log: Path | None
    listener: Listener | None = None
    model_path: str = ""

    def requests(self) -> Requests:
        yield requests.HEALTH, self._health
        yield identity.NAME, self._identify
        yield adapters.NAME, lambda: ask_adapters(self.session, self._examine_adapters)
        if self.log:
            yield placement.NAME, self._copy_log
        yield from requests_for_answers(self.session)

    def _health(self) -> None:
        session = self.session
        with session.progress.step(f"Checking {session.endpoint.url}"):
            session.folder.write(requests.HEALTH, await_health(session.endpoint))

    def _identify(self) -> None:
        seen = ask_identity(self.session)
        self.listener = find_listener(*self.session.endpoint.address)
        self.model_path = seen.model_path
        if self.listener and self.listener.cwd:
            path = self.listener.cwd / seen.model_path
            loaded = self._loaded_model(self.listener, path)
            seen = seen.model_copy(update={"sha256": loaded.identity.sha256} if loaded else {"changed_path": str(path)})
            self.session = replace(self.session, model=self.session.model or loaded)
        self.session.folder.write(identity.NAME, seen)

    def _loaded_model(self, listener: Listener, path: Path) -> Model | None:
        """Return the model at `path`, or None if it has changed since the server loaded it."""
        given, progress = self.session.model, self.session.progress
        if listener.may_have_another(path):
            return None
        if given is None:
            progress.notice("No model was given, so the checks use the file that the server has loaded.")
        loaded = given if given and path.samefile(given.path) else open_model(str(path), progress)
        return None if any(map(listener.may_have_another, loaded.paths)) else loaded

    def _examine_adapters(self, seen: Adapters) -> Adapters:
        """Resolve the server's paths in its own folder, and name each adapter as the recipe does."""
        listener = self.listener
        if not (listener and (cwd := listener.cwd) and seen.loaded):
            return seen
        own_names = {Path(path).resolve(): path for path in seen.named}
        changed = (each.path for each in seen.loaded if each.scale and listener.may_have_another(cwd / each.path))
        loaded = tuple(
            Adapter(path=own_names.get((cwd / each.path).resolve(), str(cwd / each.path)), scale=each.scale)
            for each in seen.loaded
        )
        return Adapters(loaded=loaded, named=seen.named, changed_path=next(changed, None))

    def _copy_log(self) -> None:
        session, folder = self.session, self.session.folder
        assert self.log
        folder.write(placement.TIE, observe_tie(session.endpoint, self.log))
        with session.progress.step(f"Reading {self.log.name}"):
            folder.copy_log(self.log, requests.LOG)
        model = about_model(session.model, "foreign") if session.model else {"log_format": "foreign", "table": None}
        driver = self.listener and read_driver(self.listener.pid, self.listener.env())
        process = {"program": SERVER, "status": None, "driver": driver, "model_path": self.model_path}
        folder.write(placement.PROCESS, Observation.model_validate(model | process))
