"""The README and the manual: their snippets run, and their links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import pyllama

ROOT = Path(__file__).parents[1]
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *MANUAL]
# What the manual's pages take for granted. The README stands on its own.
GIVEN = "import pyllama\nmodel = pyllama.Model.from_hub(pyllama.hub.DEFAULT_MODEL)\n"


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.slow
@pytest.mark.usefixtures("q8_path")
@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=lambda page: page.name)
def test_snippets_run(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join([GIVEN * (page.parent != ROOT), *snippets(page)]), "utf-8")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_files_that_the_architecture_page_names_exist():
    named = re.findall(
        r"`([\w/]+\.(?:py|cpp|h))`", (ROOT / "docs/architecture.md").read_text("utf-8")
    )
    ours = set(named) - {"llama.h"}
    folders = ROOT, ROOT / "pyllama", ROOT / "llama_cpp_src/native"
    assert len(ours) > 20
    assert {name for name in ours if not any((each / name).exists() for each in folders)} == set()


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in MANUAL if f"(docs/{page.name})" not in readme] == []


def test_the_reference_lists_all_that_is_exported():
    listed = set(re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE))
    exported = {name for name in pyllama.__all__ if not name.endswith("Error")}
    assert {f"pyllama.{name}" for name in exported} <= listed
