"""The tutorial is run as written, and every other page's commands and links are checked."""

import csv
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from featstore_cli.commands import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def test_the_tutorial_runs_as_written(tmp_path):
    page, folder = ROOT / "docs/tutorial.md", tmp_path / "featstore-demo"
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    shell = ["bash", "-ec", "".join(blocks(page, "sh"))]
    ran = subprocess.run(shell, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert "synthetic" in ran.stderr.splitlines()[0]
    assert "Report: featstore-demo/model/report.html" in ran.stderr
    subprocess.run([sys.executable, "-c", "".join(blocks(page, "python"))], cwd=folder, check=True)

    def probabilities(name):
        rows = csv.DictReader((folder / name).read_text("utf-8-sig").splitlines())
        return [float(row["probability"]) for row in rows]

    assert probabilities("scores.csv")[0] < 0.5 < probabilities("scores.csv")[-1]
    assert probabilities("their-scores.csv") == pytest.approx(
        probabilities("my-scores.csv"), abs=0.01
    )


@each_page
def test_commands_parse_and_python_compiles(page):
    for block in blocks(page, "python"):
        compile(block, page.name, "exec")
    for line in "".join(blocks(page, "sh|bash|console")).replace("\\\n", " ").splitlines():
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
