"""The snapshot of the public surface, and the reference pages, match the code."""

import pytest

from scripts import generate_reference, record_surface, surface

needs_tensorflow = pytest.mark.slow


@pytest.mark.parametrize(
    "part", [pytest.param("python", marks=needs_tensorflow), "commands", "protocol", "resource"]
)
def test_the_surface_is_the_recorded_one(part):
    assert set(record_surface.FACTS[part]()) == record_surface.recorded(part), (
        "Run `make reference`. If a line goes or changes, give the upgrade step in CHANGELOG.md."
    )


@pytest.mark.parametrize("page", [pytest.param("api.md", marks=needs_tensorflow), "commands.md"])
def test_the_reference_matches_the_code(page):
    written = (generate_reference.TARGET / page).read_text()
    assert written == generate_reference.text_of(page), "Run `make reference`."


def test_every_flag_is_explained():
    flags = [
        (path, each) for path, command in surface.commands() for each in surface.flags(command)
    ]
    assert len(flags) > 100
    assert [(path, flag.name) for path, flag in flags if not flag.parameter.help] == []
