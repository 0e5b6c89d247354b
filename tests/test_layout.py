"""The repository stays easy to survey."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = ("vltrain", "tests", "benchmarks", "demo", "docs", "inference", "launch", "recipes")


def test_no_folder_has_more_than_14_modules():
    folders = {path.parent for name in SOURCES for path in (ROOT / name).rglob("*.py")}
    assert ROOT / "vltrain" in folders
    counts = {str(folder.relative_to(ROOT)): len(list(folder.glob("*.py"))) for folder in folders}
    assert not {folder: count for folder, count in counts.items() if count > 14}
