"""Commands that the manual shows for a cluster, a bucket or a hundred sites at least parse."""

import re
import shlex

import pytest
from cyclopts import MissingArgumentError

from sedna_like.cli.app import app
from tests.support.processes import ROOT

BLOCK = re.compile(r"^```(?:text|console)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"(?:^|\s)sedna-like ([^&\n]*)")
SHOWN = [
    command
    for page in sorted(ROOT.glob("docs/**/*.md"))
    for block in BLOCK.findall(page.read_text())
    for command in COMMAND.findall(block.replace("\\\n", ""))
]


def test_the_commands_are_found():
    assert {"aggregator", "worker", "serve", "export"} <= {each.split()[0] for each in SHOWN}


@pytest.mark.parametrize("command", SHOWN, ids=lambda command: command.split()[0])
def test_a_shown_command_has_the_flags_and_values_of_a_real_one(command):
    words = shlex.split(command)
    _, common, _ = app.meta.parse_args([word for word in words if word != "..."])
    try:
        unknown = app.parse_known_args(common.args)[2]
    except MissingArgumentError as error:
        assert "..." in words or "--config" in words
        unknown = error.unused_tokens
    assert not unknown
