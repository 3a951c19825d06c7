import shutil
from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np
import pytest
from paths import ROOT

from reasonscope import schema
from reasonscope.errors import UserError
from reasonscope.schema.__main__ import document
from reasonscope.store import Results
from reasonscope.vectors import Vector, from_rows, vector_rows


def test_the_file_stands_alone_with_its_fixed_columns_and_provenance(study_run, tmp_path):
    with duckdb.connect(shutil.copy(study_run / "results.duckdb", tmp_path), read_only=True) as con:
        for query in (
            "SELECT task, item_id, split, gold FROM items",
            "SELECT name, task, kind, layer, weights FROM vectors",
            "SELECT task, item_id, split, arm, strength, text, answer, score FROM generations",
            "FROM arms WHERE arm = 'unsteered'",
            "FROM run WHERE format = 2 AND hardware LIKE 'CPU%' AND libraries LIKE '%torch%'",
            "FROM run WHERE study LIKE '%\"temperature\":0.7%'",
        ):
            assert con.sql(query).fetchall(), query
        assert con.sql("SELECT DISTINCT state FROM stages").fetchall() == [("done",)]


def test_every_table_and_column_is_documented():
    with duckdb.connect() as con:
        schema.create(con)
        bare = con.sql(
            """SELECT table_name FROM duckdb_tables() WHERE comment IS NULL
            UNION SELECT view_name FROM duckdb_views() WHERE comment IS NULL AND NOT internal
            UNION SELECT table_name || '.' || column_name FROM duckdb_columns()
                WHERE comment IS NULL AND table_oid IN (SELECT table_oid FROM duckdb_tables())"""
        ).fetchall()
    assert bare == []


def test_the_results_page_is_current():
    page = (ROOT / "docs/results.md").read_text("utf-8")
    assert page == document(page), "run: python -m reasonscope.schema docs/results.md"


def test_the_results_pages_query_runs(results):
    page = (ROOT / "docs/results.md").read_text("utf-8")
    assert results.rows(page.split("```sql")[1].split("```")[0])


@pytest.mark.parametrize("damage", ["empty", "text", "cut short", "scrambled", "another database"])
def test_a_damaged_file_is_named(study_run, tmp_path, damage):
    path, whole = tmp_path / "results.duckdb", (study_run / "results.duckdb").read_bytes()
    if damage == "another database":
        duckdb.connect(path).execute("CREATE TABLE t (x INTEGER)").close()
    else:
        broken = {"empty": b"", "text": b"a,b\n1,2\n", "cut short": whole[: len(whole) // 2]}
        path.write_bytes(broken.get(damage, whole[:20_000] + whole[:19_999:-1]))
    with pytest.raises(UserError, match="is damaged"), Results(tmp_path) as results:
        for table in results.column("SELECT table_name FROM duckdb_tables()"):
            results.arrow(f'FROM "{table}"')


def test_a_newer_format_is_named(altered):
    with pytest.raises(UserError, match=r"format 3, newer .* Upgrade"):
        Results(altered("run", "UPDATE run SET format = 3"))


def test_a_missing_file_names_the_command(tmp_path):
    with pytest.raises(UserError, match="reasonscope run STUDY --out"):
        Results(tmp_path)


def test_a_strangers_file_cannot_read_ours_or_change_settings(altered, tmp_path):
    secret = tmp_path / "secret.txt"
    secret.write_text("private")
    view = f"CREATE VIEW theirs AS SELECT content FROM read_text('{secret}')"
    with Results(altered("run", view)) as results:
        with pytest.raises(UserError, match="is damaged"):
            results.rows("FROM theirs")
        for sql in ("SET enable_external_access = true", f"LOAD '{secret}'", "DELETE FROM items"):
            with pytest.raises((UserError, duckdb.Error)):
                results.rows(sql)
        assert results.value("SELECT count(*) FROM items")


def test_threads_get_their_own_answers(results):
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda n: results.value("SELECT ?::INTEGER FROM run", [n]), range(200))
    assert list(answers) == list(range(200))


def test_strength_is_a_share_of_the_norm_for_ours_and_a_multiplier_for_imports():
    weights = np.array([3, 4], np.float32)
    ours = Vector({2: weights}, "a", residual_norm=10)
    imported = Vector({1: weights, 3: -weights}, "b", steer_from="prompt")
    ours, imported = from_rows(vector_rows([ours, imported])).values()
    np.testing.assert_allclose(ours.at(-0.5)[2], [-3, -4])
    assert {layer: list(x) for layer, x in imported.at(2).items()} == {1: [6, 8], 3: [-6, -8]}
    assert imported.steer_from == "prompt"
    assert ours.at(0) == {}


def test_the_arms_view_gives_the_raw_coefficient(results):
    vector = results.vectors()["tone"]
    for arm in results.rows("FROM arms WHERE arm = 'tone'"):
        added = vector.at(arm["strength"])[arm["layer"]]
        np.testing.assert_allclose(added, arm["coefficient"] * vector.weights[arm["layer"]], 1e-5)
