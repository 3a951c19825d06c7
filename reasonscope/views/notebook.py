"""A run's verdicts as a notebook shows them. This needs neither torch nor Streamlit."""

from html import escape

import pandas as pd

from reasonscope.evidence.stored import read_figures
from reasonscope.store import Results
from reasonscope.views import findings, glossary, lead, markup, report

_COLUMNS = {
    **dict.fromkeys(["vector", "task", "verdict"], str),
    "strength": float,
    "measure": str,
    **dict.fromkeys(["before", "after", "change", "change_low", "change_high"], float),
    "items": int,
    **dict.fromkeys(["score_before", "score_after"], float),
    "sentence": str,
}


def verdict_table(results: Results) -> pd.DataFrame:
    """Returns a row for each vector on each of its tasks, at the strength that dev chose.

    `measure` names the main measure: "discrimination" (an AUC) or "score". `before` and `after`
    are its values on test without and with steering, and `change_low` and `change_high` are the
    ends of the paired 95% interval of its `change`. A run without verdicts gives no rows.
    """
    rows = []
    for figures, finding in zip(read_figures(results), findings.verdicts(results), strict=True):
        score = figures.get("score")
        rows.append(
            vars(finding)
            | figures.get(figures.verdict["criterion"])
            | {"items": figures.verdict["items"]}
            | {"score_before": score["before"], "score_after": score["after"]}
        )
    return pd.DataFrame(rows, columns=list(_COLUMNS)).astype(_COLUMNS)


def summary_html(results: Results) -> str:
    """Returns the best finding over its picture, a table of the verdicts, and the run's notes.

    It holds no style sheet and no script, so it changes nothing else in a notebook.
    """
    notes, known = findings.notes(results), glossary.Glossary()
    body = report.as_html(lead.exhibit(results), known, "h3")
    if found := findings.verdicts(results):
        table = pd.DataFrame(
            {"Vector": each.vector, "Task": each.task, "Verdict": each.verdict}
            | {"Strength": each.strength}
            | {"Finding": " ".join(filter(None, [each.headline, each.reach, *each.caveats]))}
            for each in found
        )
        body += markup.table(table, {"Strength": "+g"})
        body += glossary.as_html(known.new(*table["Finding"]))
    body += "".join(f"<p><small>{escape(note)}</small></p>" for note in notes)
    # Without these classes, a notebook would typeset the text between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'
