"""The guides run from top to bottom and print the documented results."""

import re
import runpy
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "write_guides.py"))
EXPECTED_PATTERNS = {
    "customers": [r"in 4 clusters", r"high income \(9\dk\)", r"churned is 18%", r"WHEN `orders` >"],
    "events": [r"Rows were clustered, not customers", r"600 rows in 3 clusters"],
    "nightly": [r"0, 1, 2 kept; the two models differ on 0.0%", r"3 born", r"max.drift.*income"],
    "serving": [
        r'200 {"cluster": 2, "cluster_name": .*"core": true.*\n200 {"cluster": 1, .*"core": false',
        r"400 .*'age' must be a number",
        r"\n2 +.*premium.* 1\d\d\n",
        r"\(0, 274\), \(1, 191\), \(2, 135\)",
        r"cluster +belief +core +fringe\n0 +1 ",
        r"basic\| +1\|",
    ],
    "steering": [
        r"100% met when held out",
        r"limited to 30% of the rows",
        r"merged into 2; .*2 named Retirees",
        r"0 arrived and 30 departed",
        r"VIPs\n.*\nreasons +\[orders=",
    ],
    "survey": [r" 0 +1\d\d +5\d\d +4\d\.\d%", r"weighted by weight"],
    "topics": ["in 6 clusters", *(f"  {topic}, " for topic in ("refund", "password", "crash"))],
}


def parametrize_guides(needs_spark):
    guides = sorted(SCRIPT["GUIDES"].glob("*.md"))
    selected = [path for path in guides if (b"pyspark" in path.read_bytes()) == needs_spark]
    return pytest.mark.parametrize("guide", selected, ids=lambda path: path.stem)


@parametrize_guides(needs_spark=False)
def test_a_guide_runs(guide, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_prints_expected_patterns(guide)


@parametrize_guides(needs_spark=True)
def test_a_guide_runs_on_spark(guide, spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # MLflow prepends a model's code
    assert_prints_expected_patterns(guide)


def assert_prints_expected_patterns(guide):
    page = SCRIPT["run_guide"](guide.read_text(encoding="utf-8"))
    printed = "".join(
        text for language, text in SCRIPT["BLOCK"].findall(page) if language == "text"
    )
    assert [
        pattern for pattern in EXPECTED_PATTERNS[guide.stem] if not re.search(pattern, printed)
    ] == []
