"""A run's findings as text, as JSON, or as one HTML file that needs no network."""

import json
import re
import textwrap
from collections.abc import Iterable
from dataclasses import asdict
from html import escape
from pathlib import Path

from reasonscope.disk import writing
from reasonscope.errors import UserError
from reasonscope.store import Results
from reasonscope.views import (
    categories,
    charts,
    findings,
    formats,
    markup,
    ranking,
    reach,
    scores,
    vectors,
)
from reasonscope.views.exhibit import Exhibit
from reasonscope.views.findings import BRACKETS, NOTES
from reasonscope.views.verdicts import evidence, summary

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")  # a terminal would obey them
_TABLES = ("verdicts", "evidence", "controls")  # whose rows the JSON holds
_TITLE = "Findings of "
_PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
body {{ font: 16px/1.5 system-ui, sans-serif; color: #1d232b; max-width: 56rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: break-word }}
section {{ border: 1px solid #8a919c55; border-radius: 8px; padding: 0 1rem 1rem; margin: 1rem 0 }}
h4 {{ margin-bottom: 0 }} summary {{ cursor: pointer }} svg {{ max-width: 100%; height: auto }}
.aside {{ color: #5b6470; font-size: .9rem; margin-top: 0 }}
{style}
</style></head><body>
{body}
</body></html>
"""


def write_html(results: Results, path: Path, force: bool = False) -> None:
    """Writes the findings as one page. Only `force` replaces a file that is no report."""
    if path.resolve() == results.path.resolve():
        raise UserError(f"{path} is the results file itself; choose another name.")
    with writing.output(path, _is_report, force) as draft:
        draft.write_bytes(to_html(results).encode())


def _is_report(path: Path) -> bool:
    start = (_PAGE.partition("{title}")[0] + _TITLE).encode()
    with path.open("rb") as file:
        return file.read(len(start)) == start


def to_text(results: Results) -> str:
    """Returns a run's findings as wrapped text that is safe to print to a terminal."""

    def wrap(text: str) -> str:
        # Commands and paths stay whole, so that they can be copied.
        filled = textwrap.fill(text, 98, break_long_words=False, break_on_hyphens=False)
        return textwrap.indent(filled, "  ")

    blocks = [f"{_title(results)}\n{BRACKETS}"]
    for finding in findings.verdicts(results):
        blocks.append(f"{finding.title}\n{wrap(' '.join([finding.sentence, *finding.caveats]))}")
    for shown in _comparisons(results):
        table = formats.to_text(shown.table, shown.formats)
        blocks.append(f"{shown.title}\n{wrap(f'{shown.how} {shown.note}')}\n\n{table}")
    for heading, lines in _lists(results).items():
        blocks.append("\n".join([heading, *("-" + wrap(line)[1:] for line in lines)]))
    return _CONTROL_CHARACTERS.sub(" ", "\n\n".join(blocks))


def to_json(results: Results) -> str:
    """Returns the findings as JSON, each verdict with the stored rows behind it."""
    verdicts = []
    for finding in findings.verdicts(results):
        sql = "SELECT * EXCLUDE (task, arm) FROM query_table(?) WHERE task = ? AND arm = ?"
        rows = {
            table: results.rows(sql, [table, finding.task, finding.vector]) for table in _TABLES
        }
        verdicts.append(asdict(finding) | rows.pop("verdicts")[0] | rows)
    about = {key: results.run[key] for key in ("name", "model", "revision", "random_weights")}
    report = {"run": about, "verdicts": verdicts, "analyses": findings.analyses(results)}
    report |= {"ranking": ranking.rows(results), "ranking_tests": results.rows(ranking.TESTS)}
    report |= {"layer_map": results.rows("FROM layer_map ORDER BY ALL")}
    report |= {"categories": results.rows(categories.ROWS), "reach": results.rows(reach.ROWS)}
    report |= {"beside_trained": results.rows(reach.BESIDE_TRAINED)}
    return json.dumps(report | {"notes": findings.notes(results)}, indent=2)


def to_html(results: Results) -> str:
    """Returns the findings and their evidence as one HTML page, with no script."""
    body = [_tag("h1", _title(results)), _aside([BRACKETS])]
    if verdicts := findings.verdicts(results):
        body.append(picture(summary(results)))
    for finding in verdicts:
        body += ["<section>", _tag("h3", finding.title), _tag("p", finding.sentence)]
        body.append(_aside(finding.caveats))
        places = reach.exhibit(results, finding.task, finding.vector)
        body += [picture(places) if places else "", "<details><summary>Evidence</summary>"]
        body += [markup.table(places.table, places.formats)] if places else []
        for exhibit in evidence(results, finding.task, finding.vector):
            body.append(picture(exhibit) + markup.table(exhibit.table, exhibit.formats))
        if layers := vectors.layer_map(results, finding.task, finding.vector):
            body.append(picture(layers))
        body.append("</details></section>")
    for exhibit in filter(None, [*_comparisons(results), vectors.contrasts(results)]):
        body += [picture(exhibit), markup.table(exhibit.table, exhibit.formats)]
        body.append(_aside([exhibit.note]))
    if shown := scores.table_one(results):
        body += [_tag("h2", "Test scores"), markup.table(shown.table, shown.formats)]
    for heading, lines in _lists(results).items():
        body += [_tag("h2", heading), "<ul>", *(_tag("li", line) for line in lines), "</ul>"]
    return _PAGE.format(title=escape(_title(results)), style=markup.STYLE, body="\n".join(body))


def _title(results: Results) -> str:
    name, model = results.run["name"], results.run["model"]
    return f"{_TITLE}{name}" + f" on {model}" * bool(model)


def _comparisons(results: Results) -> list[Exhibit]:
    """Returns each task's ranking, its results by category, and the shares of a trained gain."""
    tables = [ranking.table(results, task) for task in ranking.tasks(results)]
    for task, columns in categories.columns(results).items():
        tables += [categories.table(results, task, column) for column in columns]
    return [*tables, *filter(None, [reach.shares(results)])]


def _lists(results: Results) -> dict[str, list[str]]:
    notes = findings.notes(results)
    return findings.analyses(results) | ({NOTES: notes} if notes else {})


def _tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"


def _aside(lines: Iterable[str]) -> str:
    return f'<p class="aside">{escape(" ".join(lines))}</p>'


def picture(exhibit: Exhibit) -> str:
    """Returns HTML with the title of an exhibit, how to read it, and any chart as inline SVG."""
    drawn = "" if (chart := exhibit.draw()) is None else charts.to_svg(chart)
    return _tag("h4", exhibit.title) + _aside([exhibit.how]) + drawn
