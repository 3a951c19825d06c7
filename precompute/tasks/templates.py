"""Prompts in which {name} stands for a row's cell."""

import re
from collections.abc import Mapping
from typing import Any

from reasonscope.precompute.tasks.records import cell_text, column_key

# {{...}} is literal, {name} is a column, and other braces, as in JSON or \boxed{}, are just text.
_FIELD = re.compile(r"\{\{([^{}]*)\}\}|\{([^\W\d][^{}\n:,\"'\\]*)\}")


def fields(*templates: str | None) -> set[str]:
    """Return the columns that these templates name, each as its `column_key`."""
    return {column_key(name) for t in templates for _, name in _FIELD.findall(t or "") if name}


def fill(template: str, cells: Mapping[str, Any]) -> str:
    """Return the template with a record's `cells` in place of its fields."""
    return _FIELD.sub(
        lambda m: cell_text(cells.get(column_key(m[2]))) if m[2] else f"{{{m[1]}}}", template
    ).strip()
