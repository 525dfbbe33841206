"""The Python in the README and in docs/ runs as written, and their links resolve."""

import re
import textwrap

import pytest

from tests.fresh_process import ROOT, run_command

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def extract_python(page):
    return "\n".join(map(textwrap.dedent, re.findall(r"```(?:python|py)\n(.*?)^ *```", page.read_text(), re.S | re.M)))


@pytest.mark.parametrize("page", [page for page in PAGES if extract_python(page)], ids=lambda page: page.name)
def test_python_blocks_run(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text(extract_python(page))
    run_command(script, cwd=tmp_path, HF_HUB_OFFLINE=1)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_exist(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    targets = re.findall(r"\]\((?!\w+:|#)([^)#]+)", prose)
    assert not [target for target in targets if not (page.parent / target).exists()]
