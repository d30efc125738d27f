"""The `sedna-like` command. Commands import what they need late, to keep --help fast."""

from sedna_like.cli.app import main as main
