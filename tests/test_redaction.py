import pytest

from harness.redaction import Secrets


@pytest.mark.parametrize(
    ("env", "args", "text"),
    [
        ({"GH_PAT": "planted-value"}, [], "sent planted-value"),
        ({"proxy_auth": "planted-value"}, [], "sent planted-value"),
        ({}, ["--api_key", "planted-value"], "sent planted-value"),
        ({}, ["--hf-token hf_planted"], "hf_planted, invalid argument: --hf-token hf-planted"),
        ({}, [], "llama-cli --hf-token=planted -m x"),
        ({}, [], "https://planted@example.invalid/x.git"),
        ({}, [], "ssh://me:planted@example.invalid/x.git"),
        ({}, [], "https://example.invalid/x.git?private_token=planted&a=b"),
    ],
)
def test_hidden(env, args, text):
    assert "planted" not in Secrets.among([env], args).hide(text)


def test_hashes_and_innocent_text_stay():
    commit = "f5e6915c28f10330885fcb9243a93ae98d3115ab"
    secrets = Secrets.among([{"CACHE_KEY": "linux-x86_64", "A_TOKEN": commit, "TOKEN_FILE": "/run/token.txt"}], [])
    record = {"source": {"commit": commit, "origin": "ssh://git@host/linux-x86_64"}, "argv": ["/run/token.txt"]}
    assert secrets.hide_in(record) == record
