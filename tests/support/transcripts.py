"""Runs a `headrace` command of the manual in this process, and compares what it prints."""

import shlex

from click.testing import CliRunner

from headrace.cli.main import headrace


def output(line):
    result = CliRunner().invoke(headrace, shlex.split(line, comments=True)[1:])
    assert result.exit_code == 0, result.output
    return result.stdout


def check_transcript(transcript):
    """Each line after the command is one that it prints, apart from spacing. `...` stands for any."""
    command, *shown = transcript.splitlines()
    printed = [line.split() for line in output(command.removeprefix("$ ")).splitlines()]
    assert [line for line in shown if line != "..." and line.split() not in printed] == []
