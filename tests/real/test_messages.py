import pytest

from tests.support import messages

pytestmark = pytest.mark.real


def test_each_message_of_the_default_pin_has_a_rule_or_is_known_to_have_none(source_tree):
    assert len(messages.messages_in(source_tree)) > 1000
    assert messages.new_in(source_tree) == {}


def test_a_new_message_is_listed(tmp_path):
    (tmp_path / "src").mkdir()
    code = 'LLAMA_LOG_ERROR("%s: the flux " "is %5.1f\\n", a, b); throw std::runtime_error("no CPU backend found");'
    (tmp_path / "src/a.cpp").write_text(code + 'SLT_WRN(slot, "%s\\n", "no flux is left");')
    assert list(messages.new_in(tmp_path)) == ["x: the flux is 1", "no flux is left"]
