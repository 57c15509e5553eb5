import pytest
import yaml

from harness.errors import UsageError
from harness.recipe.load import load_recipe
from harness.recipe.yaml_text import parse


@pytest.mark.parametrize(
    "text",
    [
        "a: &a {x: p, y: q}\nb: {y: r, <<: *a}",
        "a: &a {x: p}\nb: &b {x: q, y: q}\nc: {<<: [*a, *b], z: r}",
        "a: &a {x: {p: q}}\nb: &b {<<: *a, y: q}\nc: {<<: *b, x: {r: s}}",
        "a: {'<<': text}",
    ],
)
def test_the_merge_key_means_what_it_does_in_yaml(text):
    document = parse(text, "file")
    assert (document.data, document.duplicates) == (yaml.safe_load(text), [])


def test_a_merged_key_keeps_its_own_line():
    lines = parse("a: &a\n  x: p\n  y: q\nb:\n  <<: *a\n  y: r\n", "file").lines
    assert (lines["b", "x"], lines["b", "y"]) == (2, 6)


def test_a_recipe_with_a_merge_key(tmp_path):
    text = "source: default\nbackend: cpu\nbuild:\n  env: &env {A: b}\nrun:\n  env:\n    <<: *env\n    C: d\n"
    (tmp_path / "r.yaml").write_text(text)
    assert load_recipe(tmp_path / "r.yaml").run.env == {"A": "b", "C": "d"}


DOUBLING = "a0: &a0 {}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(15))


@pytest.mark.parametrize(
    ("text", "said"),
    [("a: {<<: text}", "line 1: << takes a mapping"), ("a: &a {<<: *a}", "20 levels"), (DOUBLING, "10000 values")],
)
def test_a_merge_that_is_wrong_or_endless(text, said):
    with pytest.raises(UsageError, match=said):
        parse(text, "file")
