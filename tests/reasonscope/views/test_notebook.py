"""The verdicts as a notebook gets them, against the tables that they come from."""

import shutil
from xml.etree import ElementTree

import duckdb
import pytest
from paths import FORMAT_1

from reasonscope.processes.launch import EXAMPLE
from reasonscope.store import FILE, Results
from reasonscope.views.notebook import summary_html, verdict_table


def example_after(sql, folder):
    with duckdb.connect(shutil.copy(EXAMPLE / FILE, folder)) as con:
        con.execute(sql)
    return Results(folder)


@pytest.mark.parametrize("path", [EXAMPLE, FORMAT_1])
def test_each_row_holds_its_verdicts_own_figures(path):
    with Results(path) as run:
        table = verdict_table(run)
        stored = run.rows(
            """SELECT arm AS vector, task, verdict, strength, criterion AS measure, e.before,
                e.after, e.change, e.change_low, e.change_high, v.items,
                s.before AS score_before, s.after AS score_after
            FROM verdicts v JOIN evidence e USING (task, arm) JOIN evidence s USING (task, arm)
            WHERE e.measure = criterion AND s.measure = 'score' ORDER BY position"""
        )
    assert len(stored) >= 7 and table.drop(columns="sentence").to_dict("records") == stored
    assert all(row.verdict in row.sentence for row in table.itertuples())


def test_the_summary_keeps_text_as_text_and_brings_no_styles(tmp_path):
    name = "<style>$x$</style>"
    sql = f"UPDATE vectors SET name = '{name}' WHERE name = 'tone';" + "".join(
        f"UPDATE {table} SET arm = '{name}' WHERE arm = 'tone';"
        for table in ("verdicts", "evidence", "side_effects")
    )
    with example_after(sql, tmp_path) as run:
        page = ElementTree.fromstring(summary_html(run))
    assert len(page.findall(".//tbody/tr")) == 8 and len(page.findall(".//{*}svg")) == 1
    assert name in [cell.text for cell in page.iter("td")]
    assert not page.findall(".//{*}style") + page.findall(".//{*}script")


def test_a_run_without_verdicts_says_so(tmp_path):
    with example_after("DELETE FROM verdicts", tmp_path) as run:
        assert list(verdict_table(run).query("change > 0")["vector"]) == []
        assert "no verdicts" in summary_html(run)
