"""Reads the manual, so that tests can run what it shows."""

import re
import textwrap
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    """The fenced blocks in a language. `page` is a path, which may be relative to the manual's folder."""
    text = (DOCS / page).read_text()
    found = re.findall(rf"^ *```(?:{language})\n(.*?)^ *```", text, re.DOTALL | re.MULTILINE)
    return [textwrap.dedent(block) for block in found]
