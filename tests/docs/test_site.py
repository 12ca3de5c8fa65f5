"""Every page of the manual can be found, on the site and in a checkout."""

import re
import tomllib

from tests.support.pages import DOCS

PAGES = {path.relative_to(DOCS).as_posix(): path for path in DOCS.rglob("*.md")}


def test_every_page_is_in_the_navigation_once():
    navigation = (DOCS.parent / "mkdocs.yml").read_text().partition("\nnav:")[2]
    assert sorted(re.findall(r"\S+\.md", navigation)) == sorted(PAGES)


def test_the_home_page_leads_to_every_page():
    linked = set(re.findall(r"\]\(([^)#]+)", PAGES["index.md"].read_text()))
    assert set(PAGES) - linked == {"index.md"}


def test_no_link_leaves_the_manual_for_a_file_that_the_site_lacks():
    outside = [
        (name, target)
        for name, path in PAGES.items()
        for target in re.findall(r"\]\((\.\./[^)#]*)", path.read_text())
        if not (path.parent / target).resolve().is_relative_to(DOCS.resolve())
    ]
    assert not outside, "name the path in code font instead"


def test_no_page_reads_differently_on_the_site_than_on_github():
    """The site restarts a list at a block indented by three spaces, and shows the escape of a cell's bar."""
    traps = r"^\d\. .*(?:\n .*)*\n\n   \S|^\|.*\\\|"
    found = {name: re.findall(traps, path.read_text(), re.MULTILINE) for name, path in PAGES.items()}
    assert not {name: lines for name, lines in found.items() if lines}, "indent by four, and avoid the bar"


def test_the_install_page_lists_every_extra():
    project = tomllib.loads((DOCS.parent / "pyproject.toml").read_text())["project"]
    first_cells = re.findall(r"^\| (`.*?`) \|", PAGES["install.md"].read_text(), re.MULTILINE)
    assert sorted(re.findall(r"\w+", " ".join(first_cells))) == sorted(project["optional-dependencies"])
