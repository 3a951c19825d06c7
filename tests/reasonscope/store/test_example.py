"""The bundled example run, and a fixture of every stored format. The example is its format's."""

import hashlib

import pytest
from browser import free_port, plain, run_pages
from paths import FORMAT_1, ROOT

from reasonscope import schema, store
from reasonscope.processes import launch
from reasonscope.study import Study
from reasonscope.study.files import load_study
from reasonscope.study.verdict import VerdictSettings

EXAMPLE = launch.EXAMPLE
FIXTURES = [store.locate(EXAMPLE), *sorted(ROOT.glob("tests/formats/*.duckdb"))]
# By format, a digest of its columns. Add to these; never change a released one.
LAYOUTS = {1: "9b775e0feb430b8e", 2: "aa73d545ac93c4ca"}
# These hold what the example does not ask for, or what only a published SAE has.
UNUSED = {
    "feature_explanations",
    "layer_choice",
    "layer_map",
    "notes",
    "other_effects",
    "other_scores",
}


def layout(tables, database):
    columns = tables.rows(
        """SELECT table_name, column_name, data_type FROM duckdb_columns()
        WHERE database_name = ? AND NOT internal AND NOT starts_with(table_name, '_')
        ORDER BY table_name, column_index""",
        [database],
    )
    return hashlib.sha256(repr(columns).encode()).hexdigest()[:16]


def test_columns_change_only_with_the_format():
    schema.create(con := store.connect(), comments=False)
    with store.Tables(con) as tables:
        digest = layout(tables, "memory")
    assert digest == LAYOUTS.get(schema.FORMAT), "Raise FORMAT, and add it to LAYOUTS."


@pytest.mark.parametrize("number", LAYOUTS)
def test_every_format_has_a_fixture(number):
    found = []
    for fixture in FIXTURES:
        with store.Results(fixture) as run:
            found.append((run.run["format"], layout(run, "results")))
    assert (number, LAYOUTS[number]) in found, (
        f"No file of format {number} is left. For a new format, run `make example`. For an old "
        "one, keep the example that was replaced: mkdir -p tests/formats && git show "
        f"COMMIT:reasonscope/example/results.duckdb > tests/formats/{number}.duckdb"
    )


def test_format_1_gives_each_vector_the_role_method_and_parent_that_it_has_today():
    sql = "SELECT DISTINCT name, role, method, parent, site, head FROM vectors"
    with store.Results(FORMAT_1) as old, store.Results(EXAMPLE) as new:
        then, now = ({row["name"]: row for row in run.rows(sql)} for run in (old, new))
    shared = then.keys() & now.keys()
    assert {now[name]["role"] for name in shared} == {"judged", "control", "variant", "exploratory"}
    assert [then[name] for name in shared] == [now[name] for name in shared]


def test_it_is_its_presets_and_shows_each_kind_of_finding_under_every_control():
    with store.Results(EXAMPLE) as run:
        assert Study.model_validate(run.study) == load_study("example")
        assert run.run["model"] == load_study("quick").model
        assert run.study["verdict"] == VerdictSettings().model_dump()
        labels = set(run.column("SELECT verdict FROM verdicts WHERE items >= 160"))
    assert labels >= {"improves reasoning", "moves the behaviour", "shifts a bias"}


def test_it_is_small_real_and_whole():
    assert (EXAMPLE / store.FILE).stat().st_size <= 10e6
    with store.Results(EXAMPLE) as run:
        assert run.run["format"] == schema.FORMAT and not run.run["random_weights"]
        assert set(run.column("SELECT state FROM stages")) == {"done"}
        published = (table for table in schema.tables() if not table.startswith("_"))
        assert {table for table in published if not len(run.arrow(f'FROM "{table}"'))} == UNUSED


@pytest.mark.parametrize("page", run_pages())
@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda fixture: fixture.stem)
def test_a_first_visit_finds_every_page_full(show, fixture, page, tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "EXAMPLE", fixture)
    monkeypatch.setenv("REASONSCOPE_BACKEND", f"http://127.0.0.1:{free_port()}")
    app = show(page, [tmp_path / "quick"])
    notices = plain([*app.info, *app.warning])
    if page == "compare":  # It shows several runs, so it names each and has no notice on one.
        assert "example (bundled)" in app.multiselect[0].value and not app.error
    else:
        assert "bundled example" in notices and not app.error
    assert ("stage" in notices) == (page == "ranking" and fixture == FORMAT_1)  # It had none.
