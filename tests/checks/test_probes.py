"""Which differences of a tokenizer a recipe accepts, and what is said of the others."""

import pytest

from harness.features.originals.checks.tokenizer import judge_tokenizer
from harness.schema.model import PROBES
from harness.schema.observation import TokenComparison

OLDER_CJK = "\u4f60\u597d\uff0c\u4e16\u754c\u3002\u3053\u3093\u306b\u3061\u306f \uc548\ub155\ud558\uc138\uc694"
FIRST_LETTERS = "\u110b\u1102\u1112\u1109\u110b"


def judged(differing, accepted=(), **same):
    original = {PROBES["code"]: [1], **dict.fromkeys(differing, (2, 3)), **same}
    compared = TokenComparison(original=original, found=original | dict.fromkeys(differing, (2,)))
    return judge_tokenizer("tokenizer", compared, accepted)


@pytest.mark.parametrize(
    ("text", "accepted", "status"),
    [
        (PROBES["korean"], ["korean"], "pass"),
        (PROBES["chinese"], ["korean"], "fail"),
        *((PROBES[script], ["cjk"], "pass") for script in ("chinese", "japanese", "korean")),
        (PROBES["digits"], ["cjk"], "fail"),
        (OLDER_CJK, ["cjk"], "pass"),
        (OLDER_CJK, ["chinese", "japanese", "korean"], "pass"),
        (OLDER_CJK, ["korean", "added-tokens"], "fail"),
    ],
)
def test_a_script_is_accepted_alone_or_as_cjk(text, accepted, status):
    assert judged([text], accepted).check.status == status


def test_lost_hangul_letters_are_named_only_where_the_ids_prove_it():
    hint = judged([PROBES["korean"]], **{FIRST_LETTERS: [2]}).failure.hint
    assert all(words in hint for words in ("first letter of each Hangul", "will not help", "to [korean]"))
    for other in ({}, {FIRST_LETTERS: [9]}):
        assert "Hangul" not in judged([PROBES["korean"]], **other).failure.hint
