"""A run's findings as text, as JSON, or as one HTML file that needs no network."""

import json
import re
import textwrap
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import asdict
from functools import partial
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
    glossary,
    lead,
    markup,
    picture,
    ranking,
    reach,
    scores,
    vectors,
)
from reasonscope.views.exhibit import Exhibit
from reasonscope.views.findings import BRACKETS, NOTES
from reasonscope.views.verdicts import evidence, summary, tally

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
h4 {{ margin-bottom: .3rem }} svg {{ display: block }}
 summary {{ cursor: pointer }} svg {{ max-width: 100%; height: auto }}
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

    def explained(*texts: str) -> str:
        terms = glossary.as_text(known.new(*texts))
        return f"\n{textwrap.indent(wrap(terms), '  ')}" * bool(terms)

    known, first = glossary.Glossary(), lead.exhibit(results)
    blocks = [_title(results), textwrap.fill(f"{first.title}.", 100, break_on_hyphens=False)]
    caption = f"{first.how} {first.note}"
    if first.chart and (plane := next(iter(picture.planes(results)), None)):
        blocks.append(picture.sketch(first.table, plane))
        for drawn, written in picture.IN_LETTERS.items():
            caption = caption.replace(drawn, written)
    blocks.append(wrap(_without_clicks(caption)) + explained(*first.words))
    blocks.append(BRACKETS + explained(BRACKETS))
    for finding in findings.verdicts(results):
        told = " ".join([finding.sentence, *finding.caveats])
        blocks.append(f"{finding.title}\n{wrap(told)}{explained(told)}")
    for shown in _comparisons(results):
        about = wrap(f"{shown.how} {shown.note}") + explained(*shown.words)
        blocks.append(f"{shown.title}\n{about}\n\n{formats.to_text(shown.table, shown.formats)}")
    for heading, lines in _lists(results).items():
        listed = ("-" + wrap(line)[1:] for line in lines)
        blocks.append("\n".join([heading, *listed]) + explained(*lines))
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
    report = {"run": about, "lead": f"{lead.exhibit(results).title}.", "verdicts": verdicts}
    report |= {"analyses": findings.analyses(results)}
    report |= {"ranking": ranking.rows(results), "ranking_tests": results.rows(ranking.TESTS)}
    report |= {"layer_map": results.rows("FROM layer_map ORDER BY ALL")}
    report |= {"categories": results.rows(categories.ROWS), "reach": results.rows(reach.ROWS)}
    report |= {"beside_trained": results.rows(reach.BESIDE_TRAINED)}
    return json.dumps(report | {"notes": findings.notes(results)}, indent=2)


def to_html(results: Results) -> str:
    """Returns the findings and their evidence as one HTML page, with no script."""
    known = glossary.Glossary()
    shown = partial(as_html, known=known)

    def tabled(exhibit: Exhibit) -> str:
        return shown(exhibit) + markup.table(exhibit.table, exhibit.formats)

    body = [_tag("h1", _title(results)), shown(lead.exhibit(results), heading="h2")]
    if verdicts := findings.verdicts(results):
        body += [_tag("h2", tally([each.verdict for each in verdicts])), _aside([BRACKETS])]
    for finding in verdicts:
        body += ["<section>", _tag("h3", finding.title), _tag("p", finding.sentence)]
        body += [_aside(finding.caveats), glossary.as_html(known.new(finding.sentence))]
        places = reach.exhibit(results, finding.task, finding.vector)
        body += [shown(places) if places else "", "<details><summary>Evidence</summary>"]
        body += [markup.table(places.table, places.formats)] if places else []
        # What is folded away may never be read, so it explains its own terms.
        folded = partial(as_html, known=deepcopy(known))
        for exhibit in evidence(results, finding.task, finding.vector):
            body.append(folded(exhibit) + markup.table(exhibit.table, exhibit.formats))
        if layers := vectors.layer_map(results, finding.task, finding.vector):
            body.append(folded(layers))
        body.append("</details></section>")
    if verdicts:
        body += map(shown, [*lead.others(results), summary(results)])
    body += map(tabled, filter(None, [*_comparisons(results), vectors.contrasts(results)]))
    if table := scores.table_one(results):
        body += [_tag("h2", "Test scores"), tabled(table)]
    for heading, lines in _lists(results).items():
        body += [_tag("h2", heading), "<ul>", *(_tag("li", line) for line in lines), "</ul>"]
        body.append(glossary.as_html(known.new(*lines)))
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


def _without_clicks(text: str) -> str:
    """Returns an exhibit's words without those that ask for a click, which a report cannot take."""
    return re.sub(r" ?Click an? [^.]*\.", "", text).strip()


def _aside(lines: Iterable[str]) -> str:
    return f'<p class="aside">{escape(_without_clicks(" ".join(lines)))}</p>'


def as_html(exhibit: Exhibit, known: glossary.Glossary, heading: str = "h4") -> str:
    """Returns an exhibit's title, any chart as inline SVG, how to read it, and its new terms."""
    drawn = "" if (chart := exhibit.draw()) is None else charts.to_svg(chart)
    terms = glossary.as_html(known.new(*exhibit.words))
    return _tag(heading, exhibit.title) + drawn + _aside([exhibit.how, exhibit.note]) + terms
