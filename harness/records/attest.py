"""A record as in-toto statements, signed in DSSE envelopes."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import Error as SigningError
from securesystemslib.signer import CryptoSigner, Key, SSlibKey

from harness.errors import UsageError
from harness.records.store import MAX_BYTES, RECORD, Stored
from harness.schema.build import Artifact
from harness.schema.record import Record
from harness.system import files

BUNDLE = "attestation.intoto.jsonl"
PASSWORD = "LLAMA_HARNESS_KEY_PASSWORD"
_PAYLOAD = "application/vnd.in-toto+json"
_STATEMENT = "https://in-toto.io/Statement/v1"
_PROVENANCE = "https://slsa.dev/provenance/v1"
_TEST_RESULT = "https://in-toto.io/attestation/test-result/v0.1"
_BUILD_TYPE = "urn:llama-harness:build:v1"
_LISTS = {"pass": "passedTests", "confirmed": "passedTests", "unavailable": "warnedTests"}
_BAD_KEY = (OSError, ValueError, TypeError, UnsupportedAlgorithm)

Json = dict[str, Any]


def load_signer(path: Path) -> CryptoSigner:
    password = os.environ.get(PASSWORD, "").encode() or None
    try:
        data = path.read_bytes()
        load: Any = serialization.load_ssh_private_key if b"OPENSSH" in data else serialization.load_pem_private_key
        return CryptoSigner(load(data, password))
    except _BAD_KEY as error:
        hint = f"Make one with `openssl genpkey -algorithm ed25519 -out key.pem`. A password goes in {PASSWORD}."
        raise UsageError(f"{path}: {getattr(error, 'strerror', 'not a private key that can be read')}", hint) from None


def load_trusted(path: Path) -> Key:
    try:
        data = path.read_bytes()
        load: Any = serialization.load_pem_public_key if b"-----BEGIN" in data else serialization.load_ssh_public_key
        return SSlibKey.from_crypto(load(data))
    except _BAD_KEY as error:
        hint = "`openssl pkey -in key.pem -pubout` prints the public half of a key."
        raise UsageError(f"{path}: {getattr(error, 'strerror', 'not a public key')}", hint) from None


def attest(stored: Stored, signer: CryptoSigner) -> list[str]:
    """Add this key's envelopes to the bundle beside the record, and return their predicates' types."""
    made, lines = list(statements(stored, signer.public_key.keyid)), []
    for statement in made:
        envelope = Envelope(json.dumps(statement).encode(), _PAYLOAD, {})
        envelope.sign(signer)
        lines.append(json.dumps(envelope.to_dict()))
    others = [line for line in _lines(stored) if signer.public_key.keyid not in line]
    files.write_text(stored.path.with_name(BUNDLE), "".join(f"{line}\n" for line in (*others, *lines)))
    return [statement["predicateType"] for statement in made]


def signer_of(stored: Stored, trusted: Sequence[Key]) -> str | None:
    """The id of a trusted key that has signed a statement about these very bytes."""
    for line in _lines(stored):
        with suppress(SigningError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            envelope = Envelope.from_dict(json.loads(line))
            keyid = next(iter(envelope.verify(list(trusted), 1)))
            predicate = json.loads(envelope.payload)["predicate"]
            named = predicate.get("configuration") or predicate["runDetails"]["byproducts"]
            if envelope.payload_type == _PAYLOAD and _resource(RECORD, stored.sha256) in named:
                return keyid
    return None


def _lines(stored: Stored) -> list[str]:
    bundle = stored.path.with_name(BUNDLE)
    return files.read_fact(bundle).splitlines() if bundle.is_file() and bundle.stat().st_size < MAX_BYTES else []


def statements(stored: Stored, keyid: str) -> Iterator[Json]:
    record, itself = stored.record, _resource(RECORD, stored.sha256)
    binaries = [_resource(name, digest) for name, digest in (record.build.files if record.build else {}).items()]
    source, artifact, model = record.source, record.artifact, record.model
    commit = [{"name": "llama.cpp", "digest": {"gitCommit": source.commit}}] if source else []
    patches = [_resource(each.name, each.sha256) for each in source.patches] if source else []
    shipped = _shipped(artifact) if artifact else []
    # For a pack or binaries from elsewhere, this host cannot say how they were built.
    has_provenance = bool(commit and record.build and not record.build.pack)
    if has_provenance:
        yield _statement([*shipped, *binaries], _PROVENANCE, _provenance(record, [*commit, *patches], itself, keyid))
    if record.kind != "build" or not has_provenance:
        is_remote = record.server and record.server.is_model_unverified
        models = [] if is_remote else [model, *(each.identity for each in record.extra_models)]
        # A patched build says nothing about the plain commit.
        tested = [*shipped, *(() if patches else commit), *binaries]
        tested += [_resource(each.filename, each.sha256) for each in models if each]
        yield _statement(tested or [itself], _TEST_RESULT, _test_result(record, itself))


def _shipped(artifact: Artifact) -> list[Json]:
    digests = artifact.image.digests if artifact.image and artifact.kind == "image" else ()
    known_as = [each.split("@sha256:", 1) for each in digests if "@sha256:" in each]
    return [_resource(*each) for each in ((artifact.name, artifact.sha256), *artifact.parts.items(), *known_as)]


def _statement(subjects: list[Json], kind: str, predicate: Json) -> Json:
    return {"_type": _STATEMENT, "subject": subjects, "predicateType": kind, "predicate": predicate}


def _resource(name: str, sha256: str) -> Json:
    return {"name": name, "digest": {"sha256": sha256}}


def _provenance(record: Record, inputs: list[Json], itself: Json, keyid: str) -> Json:
    assert record.recipe
    assert record.build
    data = record.model_dump(mode="json")
    # A reused build was made by an earlier run, at a time that this record does not have.
    times = {} if record.build.reused else {"startedOn": data["started"], "finishedOn": data["finished"]}
    logs = [_resource(name, digest) for name, digest in record.files.items() if name in ("configure.log", "build.log")]
    return {
        "buildDefinition": {
            "buildType": _BUILD_TYPE,
            "externalParameters": {key: data["recipe"][key] for key in ("source", "backend", "build")},
            "internalParameters": {key: data["build"][key] for key in ("options", "compilers")},
            "resolvedDependencies": inputs,
        },
        "runDetails": {
            "builder": {"id": f"urn:llama-harness:key:{keyid}", "version": {"llama-harness": record.harness}},
            "metadata": {"invocationId": record.id, **times},
            "byproducts": [itself, *logs],
        },
    }


def _test_result(record: Record, itself: Json) -> Json:
    """The format has no `inconclusive`, so that is FAILED. So is a build that ran nothing."""
    lists: dict[str, list[str]] = {}
    for check in record.checks:
        lists.setdefault(_LISTS.get(check.status, "failedTests"), []).append(check.name)
    model = [_resource(record.model.filename, record.model.sha256)] if record.model else []
    is_pass = record.verdict == "pass" and record.kind != "build"
    return {"result": "PASSED" if is_pass else "FAILED", "configuration": [itself, *model], **lists}
