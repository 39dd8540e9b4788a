"""`--help` and docs/flags.md, which both come from the flags' declarations."""

import runpy
from pathlib import Path

import pytest

from jaxserve.commands.cli import COMMANDS, main
from jaxserve.config.options import as_flag, options_of

ROOT = Path(__file__).parents[2]


def shown_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    return capsys.readouterr().out


def test_the_reference_is_current():
    written = runpy.run_path(str(ROOT / "scripts" / "flag-reference"))["reference"]()
    assert (ROOT / "docs" / "flags.md").read_text() == written, "Run scripts/flag-reference."


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_the_commands_own_flags_and_no_others(command, capsys):
    listed = {
        line.split()[0].rstrip(",") for line in shown_help(command, capsys).splitlines() if line.startswith("  --")
    }
    own = {as_flag(name) for name, option in options_of(COMMANDS[command].config_class).items() if option.group}
    assert listed == own | {"--config"}


def test_help_is_grouped_and_shows_defaults(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    groups = {group.partition(":")[0]: group for group in shown_help("serve", capsys).split("\n\n")}
    assert "the port to listen on (default: 8000)" in groups["Address and access"]
    assert "(default: 256 on a GPU, 32 on CPU; fewer if memory is short)" in groups["Memory and scheduling"]
