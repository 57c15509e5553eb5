"""Send the requests to a server that someone else started, and examine its process if it is on this host."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.checks import requests
from harness.errors import HarnessError
from harness.features.server import binding
from harness.features.server.checks import adapters, identity, process, workloads
from harness.features.server.log_tie import observe_tie
from harness.features.server.requests import ask_adapters, ask_identity, requests_for_answers, with_named
from harness.features.server.session import Requests, Session, send
from harness.features.server.soak import soak_requests
from harness.launchers.base import Live
from harness.llama_flags import REPOSITORY
from harness.models.gguf_file import Model, open_model
from harness.observers.listener import Listener, find_listener
from harness.observers.live_process import arguments_of, loaded_files
from harness.observers.resource_usage import read_driver
from harness.parsers.router_log import owned_lines
from harness.processes.context import Parts
from harness.processes.observe import observation
from harness.processes.server import failed_request
from harness.processes.workloads import choose_workload
from harness.programs.endpoint import BindingEndpoint, await_health
from harness.programs.router import RoutedEndpoint
from harness.recipe.inputs import Named, in_arguments
from harness.schema.build import SERVER
from harness.schema.observation import LoadedFiles, Observation
from harness.schema.server import Adapter, Adapters, ServedExtra, ServedExtras
from harness.system import files, logfile


def check_running(session: Session, log: Path | None) -> Parts:
    server = _RunningServer(session, log)
    for _ in send(session.folder, server.requests(), failed_request):
        yield server.session.workload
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
        yield adapters.NAME, self._adapters
        yield workloads.EXTRAS, self._list_extras
        if self.log:
            yield process.PLACEMENT, self._copy_log
        if self.session.recipe.artifact:
            yield process.LIBRARIES, self._list_libraries
        yield from requests_for_answers(self.session, deep=self.session.recipe.witnesses.is_deep)
        yield from soak_requests(self.session)

    @property
    def _is_binding(self) -> bool:
        return isinstance(self.session.endpoint, BindingEndpoint)

    def _health(self) -> None:
        session = self.session
        with session.progress.step(f"Checking {session.endpoint.url}"):
            session.folder.write(requests.HEALTH, health := await_health(session.endpoint))
        if health.is_binding:
            self.session = replace(session, endpoint=BindingEndpoint(**vars(session.endpoint)))

    def _identify(self) -> None:
        self.listener = find_listener(*self.session.endpoint.address)
        self.session = replace(self.session, pid=self.listener.pid if self.listener else None)
        seen = binding.ask_identity(self.session, self.listener) if self._is_binding else ask_identity(self.session)
        self.model_path = seen.model_path
        if self.listener and self.listener.cwd:
            path = self.listener.cwd / seen.model_path
            loaded = self._loaded_model(self.listener, path)
            if loaded and not self.session.model:
                self.session.progress.notice(
                    "No model was given, so the checks use the file that the server has loaded."
                )
            seen = seen.model_copy(update={"sha256": loaded.identity.sha256} if loaded else {"changed_path": str(path)})
            self.session = replace(self.session, model=self.session.model or loaded)
        session = self.session
        session.folder.write(identity.NAME, seen)
        if session.model:
            self.session = replace(session, workload=choose_workload(session.recipe, session.model, session.extras))

    def _list_extras(self) -> None:
        listener, found = self.listener, None
        arguments = arguments_of(listener.pid) if listener else []
        if listener and listener.cwd and arguments and not self._is_binding:
            named = (each for each in in_arguments(arguments, listener.env()) if each.role != "adapter")
            found = tuple(self._served(each, listener) for each in named)
        has_download = bool(REPOSITORY.values(arguments))
        self.session.folder.write(workloads.EXTRAS, ServedExtras(found=found, has_download=has_download))

    def _adapters(self) -> None:
        loaded = binding.adapters_of(self.listener) if self._is_binding else ask_adapters(self.session)
        self.session.folder.write(adapters.NAME, self._examine_adapters(with_named(self.session, loaded)))

    def _list_libraries(self) -> None:
        loaded = None
        if listener := self.listener:
            root = "" if listener.cwd else f"/proc/{listener.pid}/root"
            loaded = loaded_files(Live(listener.pid, root, None if self._is_binding else ""), listener.env())
        self.session.folder.write(process.LIBRARIES, LoadedFiles(loaded=loaded))

    def _loaded_model(self, listener: Listener, path: Path) -> Model | None:
        """Return the model at `path`, or None if it has changed since the server loaded it."""
        given, progress = self.session.model, self.session.progress
        if listener.may_have_another(path):
            return None
        loaded = given if given and path.samefile(given.path) else open_model(str(path), progress)
        return None if any(map(listener.may_have_another, loaded.paths)) else loaded

    def _examine_adapters(self, seen: Adapters) -> Adapters:
        """Resolve the server's paths in its own folder, and name each adapter as the recipe does."""
        listener = self.listener
        if not (listener and (cwd := listener.cwd)):  # a file at the same path here may be another
            return seen.model_copy(update={"named": dict.fromkeys(seen.named)})
        if not seen.loaded:
            return seen
        own_names = {Path(path).resolve(): path for path in seen.named}
        changed = (each.path for each in seen.loaded if each.scale and listener.may_have_another(cwd / each.path))
        by_hash = {digest: path for path, digest in seen.named.items() if digest}

        def name_of(path: Path) -> str:
            digest = files.sha256(path) if by_hash and path.is_file() else ""
            return own_names.get(path.resolve()) or by_hash.get(digest, str(path))

        loaded = tuple(Adapter(path=name_of(cwd / each.path), scale=each.scale) for each in seen.loaded)
        return seen.model_copy(update={"loaded": loaded, "changed_path": next(changed, None)})

    def _copy_log(self) -> None:
        session, folder = self.session, self.session.folder
        assert self.log
        folder.write(process.TIE, observe_tie(session.endpoint, self.log, session.workload))
        with session.progress.step(f"Reading {self.log.name}"):
            folder.copy_log(self.log, requests.LOG)
            if isinstance(session.endpoint, RoutedEndpoint):
                _keep_lines_of(session.endpoint.name, folder.path(requests.LOG))
        driver = self.listener and read_driver(self.listener.pid, self.listener.env())
        seen: dict[str, Any] = {"program": SERVER, "driver": driver, "model_path": self.model_path}
        unknown = Observation(log_format="foreign", **seen)
        folder.write(process.PROCESS, observation(session.model, "foreign", **seen) if session.model else unknown)

    def _served(self, named: Named, listener: Listener) -> ServedExtra:
        digest = None
        with suppress(HarnessError, OSError):
            if loaded := self._loaded_model(listener, (listener.cwd or Path()) / named.path):
                digest = loaded.identity.sha256
        return ServedExtra(role=named.role, path=named.path, scale=named.scale, sha256=digest)


def _keep_lines_of(model: str, log: Path) -> None:
    with files.replacing(log) as scratch, scratch.open("w", encoding="utf-8") as kept:
        kept.writelines(f"{line}\n" for owner, line in owned_lines(logfile.from_file(log)) if owner == model)
