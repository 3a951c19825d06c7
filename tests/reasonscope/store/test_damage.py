"""A bit is flipped in each block of a results file in turn."""

import random
import shutil
from itertools import islice

import duckdb
import pytest
from browser import plain, run_pages

from reasonscope import store
from reasonscope.errors import UserError

HEADERS, HEADER_BYTES = 3, 4096


def flipped(run):
    """The file's bytes, once for each header and block, with one bit of it changed."""
    whole, rng = store.locate(run).read_bytes(), random.Random(0)
    size = blocks(run)["block_size"]
    spans = [(n * HEADER_BYTES, HEADER_BYTES) for n in range(HEADERS)]
    spans += [(start, size) for start in range(HEADERS * HEADER_BYTES, len(whole), size)]
    for start, length in spans:
        changed = bytearray(whole)
        changed[start + rng.randrange(length)] ^= 1 << rng.randrange(8)
        yield changed


def blocks(run):
    with duckdb.connect(store.locate(run), read_only=True) as con:
        return con.sql("FROM pragma_database_size()").to_arrow_table().to_pylist()[0]


def contents(run):
    with duckdb.connect(store.locate(run), read_only=True) as con:
        names = con.sql("SELECT table_name FROM duckdb_tables()").fetchall()
        return {name: con.sql(f"SELECT t::VARCHAR FROM {name} t").fetchall() for (name,) in names}


@pytest.mark.parametrize("step", [9, pytest.param(1, marks=pytest.mark.slow)])
def test_damage_to_any_block_in_use_is_named_on_opening(study_run, tmp_path, step):
    path, unnoticed, whole = tmp_path / store.FILE, 0, contents(study_run)
    for changed in islice(flipped(study_run), 0, None, step):
        path.write_bytes(changed)
        try:
            store.Results(path).close()
        except UserError as error:
            assert str(error).startswith(f"{path} is damaged")
        else:
            unnoticed += 1
            assert contents(path) == whole
    assert unnoticed <= blocks(study_run)["free_blocks"]


@pytest.mark.slow
def test_every_page_names_the_file_and_shows_the_other_run(show, study_run, tmp_path):
    """Each block is tried on Compare, on the landing page, and on one of the pages in turn."""
    (whole := tmp_path / "whole").mkdir()
    shutil.copy(study_run / store.FILE, whole)
    pages, named = [page for page in run_pages() if page != "compare"], 0
    for number, changed in enumerate(flipped(study_run)):
        (broken := tmp_path / str(number)).mkdir()
        (broken / store.FILE).write_bytes(changed)
        line, folders = f"{broken / store.FILE} is damaged", [broken, whole]
        compare = show("compare", folders)
        if line not in plain(compare.warning):
            continue
        named += 1
        assert "One run so far" in plain(compare.subheader) and not compare.error
        landing = show("overview", folders)
        assert line in plain(landing.warning) and not landing.error
        assert landing.selectbox("choose-run").value == "whole"
        assert line in plain(show(pages[number % len(pages)], folders, run=broken.name).error)
    assert named >= HEADERS + blocks(study_run)["used_blocks"]
