"""The manual as a whole. The tests of each feature run the examples on its own page."""

import re
import subprocess
import sys

import click
import pytest

from kernel_provisioner import cli
from kernel_provisioner.policy import resolve
from tests.kernels import PATIENCE, ROOT

README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def example(language):
    return re.search(rf"(?ms)^```{language}\n(.*?)^```", README.read_text())[1]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "code", prose(page))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in README.read_text()] == []


def test_every_command_is_documented():
    listed = set(re.findall(r"`(\w+)", (ROOT / "docs/commands.md").read_text()))
    assert {"setup", "mcp"} <= set(cli.main.list_commands(click.Context(cli.main))) <= listed


def test_the_readmes_examples_work(sandbox_home, project, tmp_path):
    (tmp_path / "sandbox.toml").write_text(example("toml"))
    environ = {"HOME": str(tmp_path), "JUPYTER_SANDBOX_POLICY": str(tmp_path / "sandbox.toml")}
    assert resolve(project, environ=environ).policy.cell_timeout == 600
    printed = subprocess.check_output([sys.executable, "-c", example("python")], text=True, timeout=PATIENCE)
    assert printed == "42\n"
