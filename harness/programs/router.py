"""llama-server in router mode: the models that it offers, and the API of one of them."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from pydantic import BaseModel, TypeAdapter

from harness.llama_flags import MODEL, PORT
from harness.parsers.server_answers import RequestError, shape_of
from harness.programs.endpoint import Endpoint
from harness.schema.settings import LOOPBACK

_MODELS = "/v1/models"


class _Status(BaseModel):
    value: str
    args: tuple[str, ...] = ()


class Offered(BaseModel):
    """An entry of a router's /v1/models."""

    id: str
    status: _Status
    source: str = ""

    @property
    def is_running(self) -> bool:
        return self.status.value != "unloaded"

    @property
    def path(self) -> str:
        return ["", *MODEL.values(self.status.args)][-1]


def router_props(endpoint: Endpoint) -> dict[str, Any] | None:
    """Return None for any other server. Its own checks then say what is wrong with it."""
    with suppress(RequestError), shape_of("/props"):
        props: dict[str, Any] = json.loads(endpoint.text("/props", logged=False))
        return props if props.get("role") == "router" else None
    return None


def offered_by(endpoint: Endpoint) -> list[Offered]:
    """The answer is not stored, because it repeats each model's arguments, which may hold secrets."""
    text = Endpoint.text(endpoint, _MODELS, logged=False)
    with shape_of(_MODELS):
        return TypeAdapter(list[Offered]).validate_python(json.loads(text)["data"])


@dataclass(frozen=True)
class RoutedEndpoint(Endpoint):
    """One model, reached through its router as a client reaches it."""

    name: str = ""
    is_local: bool = False

    @property
    def address(self) -> tuple[str, int]:
        """Where the model's own process listens, if the router is on this host."""
        ports = [port for each in offered_by(self) if each.id == self.name for port in PORT.values(each.status.args)]
        return (LOOPBACK, int(ports[-1])) if self.is_local and ports and ports[-1].isdecimal() else super().address

    def text(
        self, path: str, body: object = None, logged: bool = True, on_piece: Callable[[bytes], None] = lambda _: None
    ) -> str:
        if path == _MODELS:
            with shape_of(path):
                listed = json.loads(super().text(path, logged=False))["data"]
                return json.dumps({"data": [each for each in listed if each["id"] == self.name]})
        if isinstance(body, dict):
            return super().text(path, {**body, "model": self.name}, logged, on_piece)
        # A router's /health says nothing of its models. /props waits until this one is loaded.
        route, query = ("/props", {"autoload": "true"}) if path == "/health" else (path, {})
        return super().text(f"{route}?{urlencode({'model': self.name, **query})}", body, logged, on_piece)
