"""The manual's examples run, and its links lead somewhere."""

import doctest
import re

import numpy as np
import pytest

import optimcore as oc
from processes import ROOT, code_in


@pytest.mark.parametrize("name", [n for n in oc.__all__ if ">>>" in getattr(oc, n).__doc__])
def test_docstring_examples(name):
    text = getattr(oc, name).__doc__
    example = doctest.DocTestParser().get_doctest(text, {"np": np, "oc": oc}, name, None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0


#: The recipes for trainers have a test of their own.
PAGES = [ROOT / "README.md", *sorted({*ROOT.glob("docs/*.md")} - {ROOT / "docs/trainers.md"})]


@pytest.mark.parametrize("page", list(filter(code_in, PAGES)), ids=lambda page: page.name)
def test_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code_in(page), {})


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in anchors_of(target), (page.name, path, anchor)
