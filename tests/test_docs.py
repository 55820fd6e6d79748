"""The Python in docs/python.md runs as it stands, and the manual's tables are the stored results."""

import json
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from benchmarks import pages
from benchmarks.__main__ import SUITES
from benchmarks.results import Results

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("code", re.findall(r"```python\n(.*?)```", PAGE, re.S), ids=lambda code: "")
def test_example(code, capsys):
    exec(code, {"__name__": "example"})
    assert "eagerly" not in capsys.readouterr().out


def test_the_loss_recipe(monkeypatch):
    field, term = (textwrap.indent(code, "    ") for code in re.findall(r"```py\n(.*?)```", PAGE, re.S))
    source = (ROOT / "a2c_vec.py").read_text(encoding="utf-8")
    source = source.replace("    vf_coef:", f"{field}    vf_coef:").replace(
        "    return total, {", f"{term}    return total, {{"
    )
    Path("mine.py").write_text(source, encoding="utf-8")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    subprocess.run([sys.executable, "mine.py", "--value-penalty", "0.1", "--run-dir", "run"], check=True)
    assert json.loads(Path("run/summary.json").read_text())["eager_functions"] == []
    assert json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])["losses/penalty"] > 0


@pytest.mark.parametrize("name", ["README.md", "docs/benchmarks.md", "docs/learning.md"])
def test_the_tables_are_the_stored_results(name):
    page, results = (ROOT / name).read_text(encoding="utf-8"), Results(ROOT / "benchmarks" / "results.json")
    emptied = pages.MARKED.sub(r"<!-- results: \1 -->\n", page)
    assert emptied != page and pages.filled(emptied, results, SUITES) == page, "run python -m benchmarks --docs"


def test_links_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = [
        (page, page.parent / path if path else page, anchor)
        for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    ]
    broken = [link for link in links if not link[1].exists() or (link[2] and link[2] not in anchors(link[1]))]
    assert links and not broken
