"""Every page's commands parse, its links lead somewhere, and the reference is current."""

import re
import runpy
import shlex

import pytest

from featstore_cli.commands import main
from tests.docs.pages import PAGES, ROOT, blocks

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_commands_parse_and_python_compiles(page):
    for block in blocks(page, "python"):
        compile(block, page.name, "exec")
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        if line.startswith("featstore "):
            name, *arguments = shlex.split(line, comments=True)[1:]
            if "--help" not in (name, *arguments):
                main.commands[name].make_context(name, arguments)


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_reference_is_current():
    written = runpy.run_path(str(ROOT / "docs/make_reference.py"))["reference"]()
    assert (ROOT / "docs/reference.md").read_text("utf-8") == written
