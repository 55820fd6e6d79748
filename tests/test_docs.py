"""The Python in docs/python.md runs as it stands."""

import json
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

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
