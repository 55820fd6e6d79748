"""docs/tutorial.md runs as it stands, and does what it says."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
PROGRAMS = {"python": [sys.executable], "a2c-tools": [sys.executable, "-m", "a2c_tools"]}


def test_the_tutorial(monkeypatch):
    shutil.copy(ROOT / "a2c_vec.py", ".")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    for block in re.finditer(r"```(\w+)\n(.*?)```", PAGE, re.S):
        kind, text = block.groups()
        if kind == "python":
            Path(re.findall(r"`(\w+\.py)`", PAGE[: block.start()])[-1]).write_text(text, encoding="utf-8")
        elif kind == "diff":
            old, new = ("".join(line[1:] for line in text.splitlines(True) if line[0] != sign) for sign in "+-")
            script = Path("mine.py").read_text(encoding="utf-8")
            assert script.count(old) == 1
            Path("mine.py").write_text(script.replace(old, new), encoding="utf-8")
        else:
            for program, *words in map(shlex.split, text.splitlines()):
                shutil.copy(*words) if program == "cp" else subprocess.run([*PROGRAMS[program], *words], check=True)

    summaries = {name: json.loads(Path("runs", name, "summary.json").read_text()) for name in ("first", "thrifty")}
    assert summaries["first"]["eval_return_mean"] >= 475 and summaries["thrifty"]["eager_functions"] == []
    cart, thrifty = (
        json.loads(Path("runs", name, "metrics.jsonl").read_text().splitlines()[-1]) for name in ("cart", "thrifty")
    )
    assert thrifty["info/fuel"] < 0.8 * cart["info/fuel"]
