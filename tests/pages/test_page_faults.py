"""Pages on runs that are damaged, unfinished, absent or guarded. No browser."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import reduce

import pytest
from browser import links, listed_pages, plain, run_pages

import reasonscope as rs
from reasonscope import schema, store
from reasonscope.errors import UserError
from reasonscope.processes import launch
from reasonscope.store import activity
from reasonscope.ui import runs
from reasonscope.views import generations
from reasonscope.views.generations import Arm

ENDLESS = "WITH RECURSIVE endless(n) AS (SELECT 1 UNION ALL SELECT 1 FROM endless)"


def test_a_damaged_or_newer_file_is_named_and_the_next_run_opens(show, altered):
    damaged, newer = altered("damaged"), altered("newer", "UPDATE run SET format = 99")
    (damaged / store.FILE).write_bytes(b"not a database")
    folders = [damaged, newer, altered("random", "UPDATE run SET random_weights = true")]
    app = show("vectors", folders)
    assert app.selectbox("choose-run").value == "random"
    assert all(
        words in plain(app.warning) for words in ("is damaged", "format 99", "random weights")
    )
    assert "Held-out accuracy" in plain(app.subheader)
    assert f"{damaged / store.FILE} is damaged" in plain(
        show("vectors", folders, run="damaged").error
    )


def test_damage_found_halfway_down_a_page_gets_one_line(show, altered):
    app = show("vectors", [altered("run", "DROP TABLE cosines")])
    assert "is damaged" in plain(app.error)


@pytest.mark.parametrize(
    "damage",
    [
        "DROP TABLE stages",
        "DROP TABLE evidence",
        "ALTER TABLE verdicts DROP criterion",
        "UPDATE run SET study = '{'",
        f"DROP TABLE stages; CREATE VIEW Stages AS {ENDLESS} SELECT max(n) AS state FROM endless",
        f"DROP TABLE run; CREATE VIEW run AS {ENDLESS} FROM endless",
        "DROP TABLE stages; CREATE TABLE stages (a INT, b INT, c INT, d INT, e INT, f INT, g INT, "
        "state AS ('done')); INSERT INTO stages (a) VALUES (1)",
    ],
)
def test_a_misshapen_file_gets_one_line_and_takes_no_other_run_down(show, altered, damage):
    broken, whole = altered("broken", damage), altered("whole")
    app = show("compare", [broken, whole])
    assert f"{broken / store.FILE} is damaged" in plain(app.warning) and not app.error
    assert "One run so far" in plain(app.subheader)
    with pytest.raises(UserError, match="is damaged"):
        rs.open(broken).report()


def test_a_strangers_file_shows_no_local_file_on_a_page(show, altered, tmp_path):
    (secret := tmp_path / "secret.txt").write_text("private words")
    view = f"""DROP TABLE notes; CREATE VIEW notes AS SELECT NULL::VARCHAR AS task, task AS arm,
        'mechanism' AS kind, content AS message FROM read_text('{secret}')"""
    app = show("mechanism", [altered("theirs", view)])
    assert "is damaged" in plain(app.error) and not app.warning


def test_a_files_own_views_and_macros_are_never_run(altered, results):
    sql = f"""CREATE OR REPLACE VIEW generations AS {ENDLESS} FROM endless;
        CREATE VIEW my_own AS {ENDLESS} FROM endless;
        CREATE MACRO avg(x) AS 7; CREATE MACRO list_dot_product(x, y) AS 7"""
    with store.Results(altered("theirs", sql)) as theirs:
        for query in ("SELECT round(avg(score), 9) FROM generations", "FROM arms ORDER BY ALL"):
            assert theirs.rows(query) == results.rows(query)


def test_a_small_file_of_very_many_rows_is_refused(altered, results):
    rows = 12 * results.path.stat().st_size
    sql = "DROP TABLE cosines; CREATE TABLE cosines AS SELECT {} FROM range({})"
    columns = ", ".join(f"true AS {name}" for name in schema.tables()["cosines"].names)
    assert "is damaged" in str(runs.open_run(altered("theirs", sql.format(columns, rows))))


@pytest.mark.parametrize(
    ("limit", "value", "sql"),
    [
        ("_SECONDS", 1, f"{ENDLESS} SELECT max(n) FROM endless"),
        ("_ROWS", 1000, "SELECT a.reply_id FROM replies a, replies b, replies c, replies d"),
        ("_LARGE_MB", 60, "SELECT list(range) FROM range(1e10::BIGINT)"),
    ],
)
def test_a_query_past_a_limit_is_stopped_and_the_run_goes_on(
    altered, monkeypatch, limit, value, sql
):
    monkeypatch.setattr(runs, limit, value)
    run = runs.open_run(altered("run"))
    with pytest.raises(UserError, match=f"stopped at {value:,} "):
        run.arrow(sql)
    assert run.value("SELECT count(*) FROM generations")
    assert run.value("SELECT current_setting('memory_limit')") == "45.7 MiB"  # 48 MB again


def test_a_file_open_for_writing_is_not_called_damaged_and_opens_once_closed(show, altered):
    folder = altered("run")
    hold = "import duckdb, sys; con = duckdb.connect(sys.argv[1]); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold, folder / store.FILE], **pipes) as notebook:
        notebook.stdout.readline()
        app = show("vectors", [folder])
        notebook.communicate(b"\n")
    assert "open for writing" in plain(app.error)
    assert "Held-out accuracy" in plain(app.run().subheader)


def test_readers_can_search_replies_longer_than_the_memory_limit(altered, results):
    sql = """UPDATE replies SET text = repeat(reply_id || ' thinking ', 150000) || 'Needle'
        WHERE task = 'deductive' AND split = 'test' AND arm = 'unsteered' AND sample = 0"""
    folder, arm = altered("run", sql), Arm("deductive", "test")
    run = runs.open_run(folder)
    with ThreadPoolExecutor(3) as readers:
        found = readers.map(lambda s: len(generations.find(run, arm, s)), ["needle", "le", "Zz"])
    assert list(found) == [len(generations.find(results, arm))] * 2 + [0]


def test_every_page_of_an_unfinished_run_names_its_command(show, altered, results):
    tables = results.column("SELECT table_name FROM duckdb_tables() WHERE table_name <> 'run'")
    emptied = "".join(f"DELETE FROM {table};" for table in tables if table != "stages")
    folder = altered("early", emptied + "UPDATE stages SET state = 'stopped'")
    for page in set(run_pages()) - {"live", "compare"}:
        app = show(page, [folder])
        assert results.run["command"] in plain([*app.info, *app.caption]), page


def test_a_stage_that_the_study_left_out_names_its_setting_and_the_command(show, altered, results):
    sql = "DELETE FROM stages WHERE stage = 'spans'; DELETE FROM spans"
    told = plain(show("spans", [altered("run", sql)]).info)
    assert "circuits.span_items above 0" in told and told.endswith(results.run["command"])
    for setting in re.findall(r"\w+\.[\w.]+", " ".join(store._ASKED_BY.values())):
        *sections, key = setting.split(".")
        assert key in reduce(dict.get, sections, results.study)


def test_every_page_opens_with_no_run_at_all(show, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for page in listed_pages():
        assert show(page, []).title[0].value == page.capitalize()
    assert "reasonscope run quick" in plain(show("overview", []).info)


def test_without_arguments_it_finds_the_runs_folder(show, altered, tmp_path, monkeypatch):
    altered("runs/mine")
    monkeypatch.chdir(tmp_path)
    assert show("vectors", []).selectbox("choose-run").options == ["mine"]


def test_the_example_stands_in_while_quick_runs(show, altered, study_run, monkeypatch):
    monkeypatch.setattr(launch, "EXAMPLE", study_run)
    sql = "UPDATE run SET name = 'quick'; UPDATE stages SET state = 'running' WHERE stage = 'sweep'"
    running = altered("quick", sql)
    with activity.working(running):
        app = show("vectors", [running])
        assert app.selectbox("choose-run").value == runs.EXAMPLE
        assert "It is not your run. Yours, quick, has" in plain(app.info)
        assert links(app)["Open my run"] == "vectors?run=quick"
        assert "Running" in show("vectors", [running], run="quick").get("progress")[0].proto.text
    app = show("vectors", [running])  # its process is gone
    assert "Interrupted" in plain(app.caption) and not app.get("progress")
    assert app.selectbox("choose-run").value == "quick"
    assert not app.info
    assert show("vectors", [altered("finished")]).selectbox("choose-run").value == "finished"


def test_the_example_is_offered_once_and_labelled_even_when_named(show, study_run, monkeypatch):
    monkeypatch.setattr(launch, "EXAMPLE", study_run)
    app = show("vectors", [study_run / store.FILE])
    assert app.selectbox("choose-run").options == [runs.EXAMPLE]
    assert "bundled example" in plain(app.info)


def test_no_page_shows_anything_without_the_token(show, study_run, monkeypatch):
    monkeypatch.setenv("REASONSCOPE_TOKEN", "secret")
    for page in listed_pages():
        app = show(page, [study_run])
        shown = {element.type for element in app if not hasattr(element, "children")}
        assert shown == {"title", "text_input", "button"}, page


def test_off_loopback_without_a_token_no_page_opens(show, study_run, monkeypatch):
    monkeypatch.setattr("streamlit.get_option", {"server.address": "0.0.0.0"}.get)
    app = show("examples", [study_run])
    assert "needs a token" in plain(app.error)
    assert not app.selectbox
