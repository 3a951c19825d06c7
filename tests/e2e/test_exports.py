"""Every exhibit of every page as LaTeX, CSV and SVG, and every legend on a narrow screen."""

import csv
import io
import re
import subprocess
from dataclasses import replace

import pytest
from browser import expect, listed_pages, open_window, serve, settle

from reasonscope.processes.launch import EXAMPLE
from reasonscope.store import Results
from reasonscope.ui import widgets
from reasonscope.views import charts, formats, lead, report

pytestmark = pytest.mark.slow

FOLDS = ["compared", "scores", "making", "verdict-1", "verdict-2", "related", "fit"]
UNFOLDED = {f"open-{fold}": "1" for fold in FOLDS}
HOSTILE = (
    "[a_b] & 50% $x^2$ #1 \\input{/no/file} ^^5cend ~<>|*`\"' --- d′ é ð 漢字 😀 \x00\x1b\u202e\n\n"
    + "W" * 90
    + " word" * 90
)
NUMBER = re.compile(r"'?[-+−]?\d[\d,]*(\.\d+)?(%| points)?( \[.*\])?\*?")
NAMES = re.compile(r"Item|Category|category|Tied with|tied_with|[Ll]ayers?|Puzzle|.* weight")
# The texts of a chart that lie outside it, or that were cut short.
CUT = """(svg, texts) => {
    const box = svg.getBoundingClientRect()
    return [...svg.querySelectorAll(texts)].filter(text => {
        const at = text.getBoundingClientRect()
        const outside = at.left < box.left - 0.5 || at.right > box.right + 0.5
        const short = text.closest('.role-legend') && text.textContent.endsWith('…')
        return at.width && (outside || short)
    }).map(text => text.textContent)
}"""


@pytest.fixture
def exhibits(show, study_run, monkeypatch):
    """What the pages show for the example and for the tests' own run, unfolded, in every view."""
    found = {EXAMPLE: {}, study_run: {}}
    for run, own in found.items():

        def note(exhibit, *_, own=own, **__):
            if exhibit:
                own[exhibit.name, exhibit.title] = exhibit

        monkeypatch.setattr(widgets, "show", note)
        for page in set(listed_pages()) - {"live", "studies", "examples"}:
            app = show(page, [run, *set(found) - {run}], **UNFOLDED)
            for view in app.get("button_group"):
                if view.key == "choose-view":
                    for index in range(1, len(view.options)):
                        app.button_group(view.key).set_value(view.options[index]).run()
        assert len(own) > 40 and "table-1" in {name for name, _ in own}
    return {run: list(own.values()) for run, own in found.items()}


def assert_compiles_and_fits(tables, packages, folder):
    body = "\n".join(tables)
    document = rf"\documentclass{{article}}{packages}\begin{{document}}{body}\end{{document}}"
    (folder / "paper.tex").write_text(document, "ascii")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    subprocess.run(command, cwd=folder, capture_output=True)
    log = (folder / "paper.log").read_text("latin-1")
    assert "Output written" in log, log[-1500:]
    assert re.findall("Overfull.*|Missing character.*", log) == []


def numbers_as_text(table):
    """The columns of its CSV in which a cell that reads as a number is quoted, other than names."""
    text = re.sub(r"(?m)(?<![^,\n])(True|False)\b", "1", formats.to_csv(table).decode("utf-8-sig"))
    head, *rows = csv.reader(io.StringIO(text), quoting=csv.QUOTE_NONNUMERIC)
    cells = (pair for row in rows for pair in zip(head, row, strict=True))
    quoted = {name for name, value in cells if isinstance(value, str) and NUMBER.fullmatch(value)}
    return sorted(name for name in quoted if not NAMES.fullmatch(name))


def test_every_export_is_whole(exhibits, chromium, tmp_path):
    every = [exhibit for own in exhibits.values() for exhibit in own]
    table_one = next(exhibit for exhibit in every if exhibit.name == "table-1")
    awful = table_one.table.assign(Task=HOSTILE).rename(columns={"Mono": HOSTILE})
    tables = [exhibit.latex() for exhibit in [*every, replace(table_one, table=awful)]]
    assert any("d$'$" in table for table in tables)
    assert table_one.latex().count("\n\\toprule") == 1
    assert_compiles_and_fits(tables, "", tmp_path)
    assert_compiles_and_fits(tables[-9:], r"\usepackage{booktabs,graphicx}", tmp_path)

    assert [(each.name, name) for each in every for name in numbers_as_text(each.table)] == []

    with open_window(chromium) as page:
        pictures = [charts.to_svg(each.draw()) for each in exhibits[EXAMPLE] if each.chart]
        page.set_content(f"<style>text {{ font-family: 'DejaVu Sans' }}</style>{''.join(pictures)}")
        assert len(pictures) > 20
        assert [cut for svg in page.locator("svg").all() for cut in svg.evaluate(CUT, "text")] == []


def test_the_html_report_opens_with_the_lead():
    with Results(EXAMPLE) as run:
        after_heading = report.to_html(run).partition("</h1>\n")[2]
        assert after_heading.startswith(f"<h2>{lead.exhibit(run).title}</h2><svg")


def test_the_lead_fills_the_first_screen_and_legends_are_whole_on_narrow_ones(chromium):
    with serve(chromium, [EXAMPLE]) as server:
        page = server.visit("overview")
        expect(page.get_by_role("heading", name="makes the model reason better")).to_be_in_viewport(
            ratio=1
        )
        expect(page.locator("svg.marks").first).to_be_in_viewport(ratio=1)
        random = "path[aria-roledescription=circle][aria-label*='logic/random-26']"
        page.locator(random).dispatch_event("click")
        expect(page).to_have_url(re.compile("examples.*vector=logic%2Frandom-26"))
        expect(settle(page).get_by_text("logic/random-26 at +1").first).to_be_visible()

        chips = server.visit("features", page=page).locator("svg.marks").nth(1)
        chip = chips.locator(".role-mark text").filter(has_text=re.compile(r"^\d+$")).nth(1)
        feature = chip.text_content()
        chip.click()
        expect(page).to_have_url(re.compile(f"feature={feature}"))
        expect(page.get_by_role("heading", name=f"Feature {feature}: fires on")).to_be_visible()
        settle(page).get_by_text("Features that are like").click()
        expect(page).to_have_url(re.compile("open-related=1"))
        page.reload()
        expect(page.get_by_role("heading", name=f"{feature} shares its tokens")).to_be_visible()

        for name in ("overview?open-compared=1", "refinement", "behaviour", "mechanism"):
            page.set_viewport_size({"width": 1024, "height": 800})
            server.visit(name, page=page)
            for width in (1024, 390):
                page.set_viewport_size({"width": width, "height": 800})
                for svg in settle(page).locator("svg.marks").all():
                    assert svg.evaluate(CUT, ".role-legend text") == [], (name, width)
                assert page.locator(".role-legend").count() >= 2, (name, width)

        page.set_viewport_size({"width": 1024, "height": 800})
        for name in ("ranking", "vectors"):
            tables = server.visit(name, page=page).locator(".rs-table")
            hidden = tables.evaluate_all("all => all.map(t => t.scrollWidth - t.clientWidth)")
            assert set(hidden) == {0}, name
