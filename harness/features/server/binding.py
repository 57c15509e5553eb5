"""What the server of llama-cpp-python does not tell over HTTP, taken from its process."""

import argparse

from harness.features.server.checks.row import gap_of
from harness.features.server.session import Session
from harness.observers.listener import Listener
from harness.observers.live_process import arguments_of
from harness.parsers.server_answers import RequestError
from harness.schema.server import Adapter, Identity
from harness.schema.server_api import Gap

_SETTINGS = ("model", "lora_path", "config_file")


def ask_identity(session: Session, listener: Listener | None) -> Identity:
    """/v1/models gives the model's path, unless the server was given an alias for it."""
    listed = session.endpoint.field(list[dict[str, object]], "/v1/models", at=["data"])
    if len(listed) != 1:
        raise RequestError(f"/v1/models: it lists {len(listed)} models, and only a server of one can be checked", 200)
    settings = _settings_of(listener) if listener else {}
    path = None if settings.get("config_file") else settings.get("model")
    mapped = listener.models if listener else []
    path = path or (mapped[0] if len(mapped) == 1 else str(listed[0].get("id")))
    return Identity(model_path=path, build_info="", meta=None, tensor_bytes=None)


def adapters_of(listener: Listener | None) -> tuple[Adapter, ...] | None:
    """Return None if the process does not show them, as with a config file or another program around the server."""
    settings = _settings_of(listener) if listener else {}
    if settings.get("config_file") or not settings.get("model"):
        return None
    return (Adapter(path=path, scale=1),) if (path := settings.get("lora_path")) else ()


def note_binding(session: Session, check: str) -> None:
    """Stand in for the requests of a check that needs llama-server's own endpoints."""
    session.folder.write(gap_of(check), Gap(gap="the server of llama-cpp-python cannot show this"))


def _settings_of(listener: Listener) -> dict[str, str | None]:
    """The server takes each setting from a flag, which may be abbreviated, or else from a variable."""
    arguments, env = arguments_of(listener.pid), {name.lower(): value for name, value in listener.env().items()}
    if "llama_cpp.server" not in arguments:
        return {}
    parser = argparse.ArgumentParser(add_help=False)
    for name in _SETTINGS:
        parser.add_argument(f"--{name}", nargs="?", default=env.get(name))
    return vars(parser.parse_known_args(arguments[arguments.index("llama_cpp.server") + 1 :])[0])
