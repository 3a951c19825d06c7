"""Text stays text in CSV, LaTeX, Markdown, HTML and SVG."""

import csv
import io
from html.parser import HTMLParser
from xml.etree import ElementTree

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from reasonscope.views import charts, formats, latex, markup, wording

TRICKY = st.text("![]()<>&\"'`*_~$#|\\:/@.-=+ \nawé", max_size=40)
quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.marked = [], "", ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data
        if self.get_starttag_text() == "<mark>" and self.lasttag == "mark":
            self.marked += data

    def handle_endtag(self, tag):
        self.lasttag = None


@pytest.mark.parametrize("formula", ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", " =1", "\r=1"])
def test_csv_disarms_formulas_and_leaves_numbers(formula):
    data = pd.DataFrame({"=name": [formula, "a;=1", "é"], "Change": [-0.123456789, 1.0, None]})
    rows = list(csv.reader(io.StringIO(formats.to_csv(data).decode("utf-8-sig"), newline="")))
    assert rows[:3] == [["'=name", "Change"], ["'" + formula, "-0.123456789"], ["a;=1", "1.0"]]
    assert b'"a;=1"' in formats.to_csv(data)


def test_csv_holds_a_figure_and_its_interval_as_three_numbers():
    data = pd.DataFrame({"Change [95% interval]": [wording.figure(-0.25, -0.5, 0.1, "+.0%"), None]})
    assert formats.cells(data) == [["−25% [−50%, +10%]"], ["–"]]
    read = pd.read_csv(io.BytesIO(formats.to_csv(data)))
    assert read.iloc[0].to_dict() == {"Change": -0.25, "Change from": -0.5, "Change to": 0.1}


def test_latex_runs_no_command_of_the_datas():
    data = pd.DataFrame({"task_name": ["[x] \\input{a}\n\n50% & $^^5c d′é漢"], "Score": [-0.25]})
    assert (
        r"{[}x] $\backslash$input$\{$a$\}$ 50\% \& $\$$\^{}\^{}5c d$'$\'{e}$<$U+6F22$>$"
        r" & $-$25\% \\"
    ) in latex.table(data, {"Score": ".0%"}).splitlines()


@quick
@given(TRICKY)
def test_escaped_markdown_renders_as_its_text(text):
    page = Parsed(MarkdownIt().enable(["table", "strikethrough"]).render(markup.md(text)))
    assert {tag for tag, _ in page.tags} <= {"p"}
    assert page.text.replace("\u2060", "").split() == text.split()


def test_a_command_in_a_message_can_be_copied():
    command = "reasonscope run C:/my_study.toml --out runs/a-b --only sweep"
    assert Parsed(MarkdownIt().render(markup.md(command))).text.strip() == command


@quick
@given(TRICKY, st.integers(0, 40), st.integers(0, 40))
def test_a_mark_covers_its_span_and_nothing_becomes_html(text, start, stop):
    page = Parsed(markup.marked(text, [(start, stop)]))
    assert {tag for tag, _ in page.tags} <= {"div", "mark"}
    assert (page.text, page.marked) == (text, text[start:stop])


def test_tokens_are_shaded_by_sign_and_size():
    tokens = ["<b>", '" onclick="x', "c", "d"]
    page = Parsed(markup.shaded(tokens, [2.0, -1.0, 0.0, float("nan")]))
    spans = [attributes for tag, attributes in page.tags if tag == "span"]
    assert page.text == "".join(tokens)
    assert all(set(span) == {"style", "title"} for span in spans)
    shades = [span["style"].removeprefix("background:") for span in spans]
    assert [shade[:7] for shade in shades[:2]] == [markup.BLUE, markup.ORANGE]
    depths = [int(shade[7:], 16) for shade in shades]
    assert depths[1:] == [pytest.approx(depths[0] / 2, abs=1), 0, 0]


def test_a_task_keeps_its_colour_and_baselines_are_grey():
    first = charts.colours(["deductive", "deductive/complementary", "tone", "unsteered"])
    second = charts.colours(["abductive", "tone", "JustLogic"])
    assert len(set(first.values())) == 4
    assert (first["deductive"], first["tone"]) == (second["JustLogic"], second["tone"])
    assert first["unsteered"] == charts.GREY
    assert len(set(charts.colours(["Random direction", "Shuffled labels"]).values())) == 2


def test_the_head_grid_of_a_large_model_can_be_drawn():
    grid = pd.DataFrame([(x, y, 0.1) for x in range(64) for y in range(80)], columns=list("xyv"))
    (rows,) = charts.to_spec(charts.heatmap(grid, "x", "y", "v"))["datasets"].values()
    assert len(rows) == 64 * 80


def test_charts_are_valid_and_draw_awkward_names_as_text():
    name = "<script>a.b[0]</script>"
    data = pd.DataFrame({"p. [x]": [0.1, 0.2], "x": [1, 2], "lo": 0.0, "hi": 0.3, "n": [name, "b"]})
    for chart in (
        charts.curve(data, "x", "p. [x]", "lo", "hi", colour="n", baseline=0.1, pick=True),
        charts.heatmap(data, "x", "n", "p. [x]", chance=0.05, pick=True),
        charts.intervals(data, "n", "p. [x]", "lo", "hi", pick=True),
    ):
        chart.to_dict(validate=True)
        svg = ElementTree.fromstring(charts.to_svg(chart))
        assert name in [node.text for node in svg.iter("{http://www.w3.org/2000/svg}text")]


def test_charts_write_a_change_of_a_share_in_points_and_zero_without_a_sign():
    data = pd.DataFrame({"n": ["a", "b", "c"], "v": [-0.2, 0.0, 0.2]})
    for chart in (
        charts.heatmap(data, "n", "n", "v", value_format="+.0%"),
        charts.intervals(data, "n", "v", value_format="+.0%"),
    ):
        texts = set(ElementTree.fromstring(charts.to_svg(chart)).itertext())
        assert {"−20 pts", "0 pts", "+20 pts"} <= texts and "+0 pts" not in texts
