"""The manual's examples run, and its links, settings and flags are the product's."""

import dataclasses
import re
import subprocess

import pytest

import meshkit
from meshkit.settings import Settings

from harness import BIN, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def examples(page):
    """Blocks marked `python` run, one after the other. Those marked `py` or `diff` are fragments."""
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run_on_two_ranks(lab, page):
    job = lab.start([BIN / "meshkit", "run", "-n", 2, lab.script(examples(page))], GLOO_SOCKET_IFNAME="lo")
    job.succeed()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {path}#{anchor}"


def test_every_public_name_setting_and_flag_is_described():
    interface, reference = ((ROOT / "docs" / name).read_text() for name in ("interface.md", "settings.md"))
    assert [name for name in meshkit.__all__ if f"`{name}" not in interface] == []
    assert [f.name for f in dataclasses.fields(Settings) if f.metadata and f"`{f.name}`" not in reference] == []
    for command in (["meshkit-master"], *(["meshkit", name] for name in ("run", "watch", "status", "trace", "doctor"))):
        usage = subprocess.run([BIN / command[0], *command[1:], "--help"], capture_output=True, text=True, check=True)
        assert {flag for flag in re.findall(r"--[a-z-]+", usage.stdout) if flag not in reference} == {"--help"}
