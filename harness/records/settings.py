"""Compare the settings of two recipes, of which either may have its secrets hidden."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import PurePath
from typing import Any

from harness.backends import BACKENDS
from harness.recipe.inputs import preset_values
from harness.redaction import HIDDEN, Secrets
from harness.schema.build import as_numbers
from harness.schema.recipe import CANARY, Recipe

# These change neither the binaries nor what a pass means.
IMMATERIAL = (
    *("name", "format", "source.commit", "source.tag", "source.from", "compare.against.tag", "compare.against.from"),
    *("build.jobs", "build.timeout", "build.probe", "run.timeout", "server.port"),
    # An artifact is compared by its hash.
    *("artifact.bin_dir", "artifact.wheel", "artifact.python", "artifact.sha256"),
)
ARTIFACT = "artifact"
# Folders differ from host to host, so these are compared by the file's name here, and by content in the fingerprint.
_PATHS = (
    *("model.path", "model.original", "model.imatrix", "model.projector.path", "model.draft.path"),
    *("server.held_out.path", "server.template", "bench.text"),
)
_COMMANDS = ("server.command", "server.client", "server.held_out.command", "source.patches", "compare.against.patches")
_TAKES_CODE = re.compile(r"-[a-z]*[ce]|--eval")
_CHECKS = ("expect.", "witnesses.")
_WITNESS = ("off", "generated", "on", "required")
_ADDS_A_CHECK = (
    *("expect.device", "expect.reply", "expect.min_", "expect.max_", "expect.libraries", "witnesses.backend_ops"),
    *("model.sha256", "model.tokenizer_", "model.chat_"),
)
_ARCHITECTURES = {f"build.options.{name}" for backend in BACKENDS.values() for name in backend.architecture_options}


def secrets_of(recipe: Recipe | None, api_key: str | None = None) -> Secrets:
    """Collect the secrets of the environment, of a recipe and of a server's API key."""
    secrets = Secrets.of_shell(os.environ) | Secrets.among([{"API_KEY": api_key or ""}], ())
    if recipe is None:
        return secrets
    against = recipe.compare.against.from_ if recipe.compare and recipe.compare.against else ()
    places = [place for place in (*recipe.source.from_, *against) if isinstance(place, str)]
    secrets |= Secrets.among([recipe.build.env, recipe.build.options, recipe.run.env], places)
    secrets |= Secrets.among([], recipe.run.args)
    if recipe.artifact:
        settings = (word.removeprefix("--env=").partition("=") for word in recipe.artifact.image_options)
        secrets |= Secrets.among([{name: value} for name, _, value in settings], ())
    if server := recipe.server:
        secrets |= Secrets.among([{"API_KEY": os.environ.get(server.api_key_env or "", "")}], server.args)
        secrets |= Secrets.among(preset_values(server.command), server.command) | Secrets.among([], server.client)
        secrets |= Secrets.among([], server.held_out.command if server.held_out else ())
    return secrets


@lru_cache(maxsize=4096)
def derive_key(secret: str, commit: str) -> str:
    """Return a digest from which `secret` is costly to guess. The commit is the salt that all hosts know."""
    salt = f"llama-harness {commit}".encode()
    data = secret.encode(errors="surrogatepass")
    return hashlib.scrypt(data, salt=salt, n=2**15, r=8, p=1, maxmem=64 << 20, dklen=32).hex()


@dataclass(frozen=True, eq=False)
class Settings:
    """A recipe's settings by dotted key."""

    recipe: Recipe
    values: Mapping[str, Any]
    shown: Mapping[str, Any]
    """The values as a record has them, with secrets hidden."""
    digests: Mapping[str, str]
    """For a record, `fingerprint.secrets`."""
    artifact: str | None = None
    """The hash of the artifact that was verified, or that a cell names."""

    @classmethod
    def of_recipe(cls, recipe: Recipe, artifact: str | None = None) -> "Settings":
        data = _as_data(recipe)
        return cls(recipe, _flatten(data), _flatten(secrets_of(recipe).hide_in(data)), {}, artifact)

    @classmethod
    def of_record(cls, recipe: Recipe, digests: Mapping[str, str], artifact: str | None = None) -> "Settings":
        values = _flatten(_as_data(recipe))
        return cls(recipe, values, values, digests, artifact)

    def secret_digests(self) -> dict[str, str]:
        hidden = (key for key, value in self.values.items() if value != self.shown[key])
        return {key: digest for key in hidden if not key.startswith(IMMATERIAL) and (digest := self.digest(key))}

    def digest(self, key: str) -> str | None:
        """Return the digest of a setting's real value, or `None` if a record hides the value and has no digest."""
        text = _text(self.values[key])
        return self.digests.get(key) if HIDDEN in text else derive_key(f"{key}={text}", self.recipe.source.commit)


def differing_keys(found: Settings, wanted: Settings, *, is_pass: bool, ignored: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield each key that keeps a run with `found` from counting for `wanted`. Stricter checks and added stages count.

    A failure also counts if its checks were weaker. `ignored` has prefixes of keys that do not bear on the result.
    """
    added = tuple(f"{section}." for section in ("server", "bench", "compare") if not _has_stage(wanted.recipe, section))
    if wanted.recipe.artifact:
        ignored += ("build.", "source.")
        yield from () if wanted.artifact and found.artifact == wanted.artifact else [ARTIFACT]
    keys = {key for key, _ in found.values.items() ^ wanted.values.items()} | found.digests.keys()
    for key in sorted(keys):
        has, wants = found.values.get(key), wanted.values.get(key)
        is_renamed = key == "model.path" and wanted.recipe.model.sha256 and has != CANARY
        # A command line changes the main run too. A failure of an added stage says nothing of a cell without it.
        is_added = (
            key.startswith(added)
            and key != "server.command"
            and (is_pass or not key.startswith(("server.", "compare.")))
        )
        if key.startswith((*IMMATERIAL, *ignored)) or is_added or is_renamed or _is_stricter(key, has, wants):
            continue
        # A run that fails with fewer checks would fail with all of them.
        is_weaker = key.startswith(_CHECKS) and key != "expect.software_device" and _is_stricter(key, wants, has)
        if not ((is_weaker and not is_pass) or is_same(key, found, wanted, is_pass=is_pass)):
            yield key


def _has_stage(recipe: Recipe, section: str) -> bool:
    return bool(recipe.compare and recipe.compare.against if section == "compare" else getattr(recipe, section))


def is_same(key: str, found: Settings, wanted: Settings, *, is_pass: bool) -> bool:
    """Whether a setting has the same value in both. Where a secret leaves that open, a failure counts."""
    has, wants = found.values.get(key), wanted.values.get(key)
    if has is None or wants is None or not (HIDDEN in _text(has) or HIDDEN in _text(wants)):
        return bool(has == wants)
    if not (_may_hide(key, _text(has), _text(wants)) or _may_hide(key, _text(wants), _text(has))):
        return False
    if (ours := found.digest(key)) and (theirs := wanted.digest(key)):
        return ours == theirs
    return not is_pass or found.shown[key] == wanted.shown[key]


def describe_difference(key: str, found: Settings, wanted: Settings) -> str:
    has, wants = (each.shown.get(key, "unset") for each in (found, wanted))
    if key == ARTIFACT and not wanted.artifact:
        return "the cell's artifact is not on this host, and the recipe has no artifact.sha256 to compare with"
    if key == ARTIFACT:
        verified = f"another artifact, with the hash {found.artifact[:12]}" if found.artifact else "no artifact"
        return f"it verified {verified}, and the cell's has {(wanted.artifact or '')[:12]}"
    if key == "run.emulate" and wanted.recipe.run.emulate is None:
        return f"it ran on an emulated {has}, which does not stand for hardware"
    if key == "expect.software_device":
        return "it allows a software device"
    if HIDDEN in _text(has) or HIDDEN in _text(wants):
        return f"it has another recipe: {key}, which holds a secret, differs"
    if key == "model.path" and has == wants:
        return f"it looked for {has} in another folder, and did not find it"
    kind = "a weakened expectation" if key.startswith(_CHECKS) else "another recipe"
    has, wants = (list(each) if isinstance(each, tuple) else each for each in (has, wants))
    return f"it has {kind}: {key} is {has}, not {wants}"


def _as_data(recipe: Recipe) -> dict[str, Any]:
    """Return the recipe with its default offload filled in, which a `Recipe` that was built in Python lacks."""
    data = recipe.model_dump(mode="json")
    data["expect"]["offload"] = recipe.expected_offload
    if not (recipe.compare and recipe.compare.against):  # the rest of that section is for the command `compare`
        data["compare"] = None
    for extra in (*data["model"]["adapters"], *data["model"]["control_vectors"]):
        if not extra["path"].startswith("hf:"):  # a local file is compared by its content
            extra["path"] = PurePath(extra["path"]).name
    if recipe.expect.libraries is not None:  # an empty list is a limit too
        data["expect"]["libraries"] = ", ".join(sorted(recipe.expect.libraries)) or "none"
    if recipe.artifact and not recipe.artifact.bin_dir:  # the image is then the artifact itself
        data["artifact"]["image"] = None
    return data


def _flatten(data: dict[str, Any]) -> dict[str, Any]:
    """Return hashable values by dotted key."""
    values = flattened(data)
    for key in values.keys() & _PATHS:
        values[key] = values[key] if values[key].startswith("hf:") else PurePath(values[key]).name
    for key in values.keys() & _COMMANDS:
        values[key] = list(_without_folders(values[key]))
    for key, value in values.items():
        if isinstance(value, list):
            values[key] = tuple(json.dumps(each, sort_keys=True) if isinstance(each, dict) else each for each in value)
    return values


def _without_folders(command: Sequence[str]) -> Iterator[str]:
    """Yield a command's words, with each absolute path as its file's name. Code, URLs and fractions stay whole."""
    for previous, word in zip(("", *command), command, strict=False):
        is_path = word.startswith("/") and not _TAKES_CODE.fullmatch(previous)
        yield PurePath(word).name if is_path else word


def _text(value: object) -> str:
    return "\0".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _may_hide(key: str, hidden: str, text: str) -> bool:
    """Whether `text` starts and ends as `hidden` does, outside its secrets."""
    # Hiding keeps a secret's line ends, and puts them after the mark.
    start, end = hidden.partition(HIDDEN)[0], hidden.rpartition(HIDDEN)[2].lstrip("\n")
    if key in (*_PATHS, *_COMMANDS):  # a secret that covers a slash leaves folders that `text` has dropped
        start, end = start[: start.rfind("\0") + 1], end.rpartition("/")[2]
    return HIDDEN in hidden and text.startswith(start) and text.endswith(end)


def _is_stricter(key: str, has: Any, wants: Any) -> bool:
    if wants is None:
        return key.startswith(_ADDS_A_CHECK) or key in _ARCHITECTURES
    if key.startswith("witnesses.") and wants in _WITNESS:
        return _WITNESS.index(has) > _WITNESS.index(wants)
    if key == "witnesses.tolerance":
        return bool(has < wants)
    if key == "witnesses.architecture_seconds":
        return bool(has > wants)
    if key == "witnesses.backend_ops":
        return set(has or ()) >= set(wants) or "all" in (has or ())
    if key.startswith("expect.max_"):
        return has is not None and as_numbers(has) < as_numbers(wants)
    if key in ("expect.min_layers", "expect.min_devices", "expect.min_acceptance"):
        return has is not None and has > wants
    if key == "expect.tools":
        return bool(has)
    return key in ("expect.software_device", "expect.host_kv_cache") and not has


def flattened(data: Any, prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one, with dotted keys. Empty values are left out."""
    if not isinstance(data, dict):
        return {} if data is None or data == [] else {prefix.removesuffix("."): data}
    return {key: value for name, part in data.items() for key, value in flattened(part, f"{prefix}{name}.").items()}
