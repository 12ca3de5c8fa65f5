import json
import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from headrace.cli.main import headrace as cli
from headrace.scenarios import built_in_names

PAGE = (Path(__file__).parents[2] / "docs/guides/planning.md").read_text()


@pytest.fixture(autouse=True)
def no_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def output(line):
    result = CliRunner().invoke(cli, shlex.split(line, comments=True))
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_python_example_runs():
    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.S)[1], names)
    assert names["hpa"].replicas == 48


def test_the_snippet_is_what_plan_prints():
    assert re.search(r"```toml\n(.*?)```", PAGE, re.S)[1] in output("plan spike")


@pytest.mark.slow
@pytest.mark.parametrize("line", re.findall(r"^headrace ((?:simulate|plan) .*)", PAGE, re.M))
def test_the_commands_run(line):
    assert "Wait in seconds" in output(line)


@pytest.mark.slow
@pytest.mark.parametrize("name", built_in_names())
def test_the_published_savings_are_current(name):
    facts = json.loads(output(f"plan {name} --json"))
    cells = [
        f"{facts[key]['pod_hours']:.2f} ({facts[key]['pod_starts']})"
        + ", too slow" * (not facts[key]["meets_max_wait"])
        for key in ("planned", "fixed", "depth_only", "tuned_depth_only")
    ]
    assert " | ".join([f"`{name}`", *cells, f"{round(100 * facts['saving'])}%"]) in PAGE
