"""The README's and the docs' code runs, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.M))


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda x: x.stem)
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(code_of(page), page, "exec"), {})


@pytest.mark.gpu
def test_a_new_format_and_epilogue_run_on_the_gpu():
    names = {}
    exec(code_of(ROOT / "docs/architecture.md"), names)
    assert names["device"].startswith(("cuda", "hip"))


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.stem)
def test_links(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
