"""The manual's examples run, in order, in an empty folder. A block that starts with `# name.ext` is that file."""

import re

import pytest

from caudal import Policy
from tests.support.manual import BLOCK, ROOT, run

PAGES = [
    ROOT / "README.md",
    ROOT / "ARCHITECTURE.md",
    *sorted(ROOT.glob("docs/*.md")),
    *ROOT.glob("examples/**/*.md"),
]
COMMAND = re.compile(r"(caudal (?!serve)|pytest )")


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md", "docs/python.md"])
def test_the_examples_run(page, tmp_path):
    program = []
    for language, text in BLOCK.findall((ROOT / page).read_text()):
        if file := re.match(r"# (\w+\.\w+)\n", text):
            (tmp_path / file[1]).write_text(text)
        if language == "python":
            program.append(text)
        elif language == "sh":
            for command in filter(COMMAND.match, text.splitlines()):
                run(command, tmp_path)
    assert program
    (tmp_path / "page.py").write_text("\n".join(program))
    run("python page.py", tmp_path)


def test_every_policy_shown_loads():
    policies = [text for page in PAGES for language, text in BLOCK.findall(page.read_text()) if language == "toml"]
    assert len([Policy.parse(text) for text in policies]) > 5


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_named_tests_exist(page):
    text = page.read_text()
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!https?:)([^)]+)\)", text)):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    tests = "".join(file.read_text() for file in ROOT.glob("tests/**/test_*.py"))
    for name in re.findall(r"`(test_\w+)`", text):
        assert f"def {name}(" in tests, name
