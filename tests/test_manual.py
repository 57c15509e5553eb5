"""The manual agrees with itself and with the code. test_tutorial.py and test_how_to.py run its commands."""

import re

import pytest
import typer

from harness.cli.main import app
from harness.verdicts.judge import CHECKS
from tests.support.command import ROOT
from tests.support.pages import PAGES, anchors_in, commands_in

COMMANDS = typer.main.get_command(app).commands
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@each_page
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors_in(target), (name, anchor)


@each_page
def test_every_command_is_accepted(page):
    for name, *args in commands_in(page):
        COMMANDS[name].make_context(name, args)


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in PAGES) <= 31_000, "cut as much as you add"


def test_artifact_is_spelt_as_in_the_keys():
    pages = [*PAGES, ROOT / "CHANGELOG.md"]
    assert [page.name for page in pages if re.search("(?i)artefact", page.read_text())] == []


def test_every_check_and_every_flag_is_described():
    text = "".join(page.read_text() for page in PAGES).replace("`.", "`server.")
    flags = {flag for command in COMMANDS.values() for each in command.params if not each.hidden for flag in each.opts}
    assert [flag for flag in sorted(flags) if flag.startswith("--") and flag not in text] == []
    assert [rule.name for rule in CHECKS if f"`{rule.name}`" not in text] == []


def test_help_groups_every_command_by_its_job(harness):
    shown = harness("--help", code=0).stdout
    assert re.search(r"Find a cause:\n +explain ", shown)
    assert [name for name in COMMANDS if f"\n  {name} " not in shown] == []
