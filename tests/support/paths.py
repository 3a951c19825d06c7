"""Places in the checkout."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
FORMAT_1 = ROOT / "tests/formats/1.duckdb"
