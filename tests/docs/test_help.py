from click.testing import CliRunner

from headrace.cli.main import COMMANDS, headrace


def test_the_help_lists_each_command_once_under_a_task():
    sections = CliRunner().invoke(headrace, ["--help"], terminal_width=100).output.split("\n\n")[-5:]
    tasks = {
        heading: [row.split()[0] for row in rows]
        for heading, *rows in (each.splitlines() for each in sections)
    }
    assert tasks["Get started:"] == ["init", "demo", "broker"]
    assert "dlq" in tasks["Operate a running fleet:"]
    assert sorted(name for names in tasks.values() for name in names) == sorted(set(COMMANDS))
