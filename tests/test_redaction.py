import shlex

import pytest

from harness.redaction import HIDDEN, Secrets, hide_logins

RUN = "planted0123456789abcdefXYZ"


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
    secrets = Secrets.of_shell({"CACHE_KEY": "linux-x86_64", "A_TOKEN": commit, "TOKEN_FILE": "/run/token.txt"})
    record = {"source": {"commit": commit, "origin": "ssh://git@host/linux-x86_64"}, "argv": ["/run/token.txt"]}
    assert secrets.hide_in(record) == record


def test_a_variable_that_ends_in_key_is_hidden_unless_it_is_short():
    env = {"OPENAI_KEY": "planted-1", "SORT_KEY": "name", "MONKEY": "a-long-name", "KEY_ORDER": "ascending"}
    secrets = Secrets.among([env], []) | Secrets.of_shell({"AZURE_KEY": "planted-in-the-shell"})
    assert secrets.values == ("planted-in-the-shell", "planted-1")
    assert Secrets(()).hide_in({"env": env}) == {"env": env | {"OPENAI_KEY": HIDDEN}}


@pytest.mark.parametrize("token", [f"sk-{RUN}", f"sk-proj-a_b-{RUN}-c_d", f"hf_{RUN}"])
@pytest.mark.parametrize("place", ["{}", "Bearer {}.", "f('{}')", "X={},y", r"a\n{}\n", "\x1b[1m{}", "Bearer%20{}"])
def test_a_token_is_known_by_its_form(token, place):
    text, hidden = place.format(token), place.format(HIDDEN)
    assert hide_logins(text) == hidden
    assert Secrets(()).hide_in({"reply": text, "varied": {"x": text}}) == {"reply": hidden, "varied": {"x": hidden}}


@pytest.mark.parametrize(
    "text",
    [
        "hf_model_smollm2_135m_instruct",
        f"hf_model_{RUN}",
        "sk-llama-3-8b-instruct-Q4_K_M",
        f"task-{RUN}",
        f"llama-sk-{RUN}",
        f"/models/sk-{RUN}",
        f"hf_{RUN}/m.gguf",
        f"sk-{RUN}-q4.gguf",
        'tokenizer.ggml.tokens arr[str,49152] = ["sk-", "hf_", "sk-learn", "hf_hub_download", ...',
    ],
)
def test_a_name_that_starts_like_a_token_stays(text):
    assert Secrets.of_any_program(["app", text]).hide(text) == text


@pytest.mark.parametrize("flag", ["-u ", "-u", "-U ", "-su ", "--user ", "--user=", "--proxy-user "])
@pytest.mark.parametrize("login", ["ada:planted-1", "ada:pw", "planted-1:", "1234:planted-1"])
def test_a_login_after_a_flag_is_hidden(flag, login):
    argv = ["curl", *f"{flag}{login}".split(), "http://127.0.0.1"]
    secrets = Secrets.of_any_program(argv)
    assert " ".join(secrets.hide_in_command(argv)) == f"curl {flag}{HIDDEN} http://127.0.0.1"
    assert ("planted-1" in secrets.values) == ("planted-1" in login)


@pytest.mark.parametrize(
    "line",
    [
        "docker run -u 1000:1000 --user=10000:10000 image",
        "python -u app.py a:bcdefghij",
        "client -u http://127.0.0.1:8080 -u localhost:8080 --user ada -ub 512 -url=a:b",
        """sh -c 'curl -u "ada:$MY_PASSWORD"'""",
    ],
)
def test_other_uses_of_those_flags_hold_no_secret(line):
    secrets = Secrets.of_any_program(argv := shlex.split(line))
    assert (secrets.values, secrets.hide_in_command(argv)) == ((), argv)
