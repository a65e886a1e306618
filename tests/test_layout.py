"""A folder's listing stays short enough to show what its parts are."""

from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDERS = ("benchmarks", "cases", "harness", "kernels", "reference", "reports", "tests")


def test_no_folder_has_more_than_15_modules():
    modules = (file for name in FOLDERS for file in (ROOT / name).rglob("*.py") if file.name != "__init__.py")
    counts = Counter(str(file.parent.relative_to(ROOT)) for file in modules)
    assert counts.keys() >= set(FOLDERS)
    assert {folder: count for folder, count in counts.items() if count > 15} == {}
