"""A run replaces only what its own study wrote."""

import shutil
from pathlib import Path

import duckdb
import pytest
from paths import FORMAT_1
from toy_stages import STUDY, published, toy

from reasonscope.disk import writing
from reasonscope.errors import UserError
from reasonscope.precompute.pipeline import run_study
from reasonscope.precompute.runtime.stage import Part, Stage
from reasonscope.store.activity import PAGE

OUT = Path("runs/study")


@pytest.fixture(autouse=True)
def _two_studies(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    for name in "ab":
        Path(name).mkdir()
        Path(name, "study.toml").write_text(f"# {name}")


def run(text, source="a/study.toml", out=OUT, **options):
    said = []
    run_study(
        STUDY, Path(out), None, [toy("first", text)], source=source, say=said.append, **options
    )
    return "\n".join(said)


def everything():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(message, *arguments, **options):
    before = everything()
    with pytest.raises(UserError, match=message):
        run(*arguments, **options)
    assert everything() == before


def copies():
    return list(OUT.glob("results-*.duckdb"))


def test_another_study_of_the_same_name_is_refused_and_prunes_nothing():
    run("a")
    assert_refused(r"holds the run of .*a/study.toml, not of b/", "b", "b/study.toml", prune=True)
    assert_refused("holds the run of", "b", "quick")
    assert "are kept as runs/study/results-" in run("b", "b/study.toml", force=True)
    assert [published(path) for path in (OUT, *copies())] == [["b"], ["a"]]
    assert_refused("holds the run of .*b/study.toml", "a")


def test_a_study_keeps_its_folder_when_it_is_edited_renamed_or_moved(tmp_path, monkeypatch):
    run("a")
    Path("a/study.toml").write_text("# edited")
    run("a", "b/../a/study.toml")
    Path("a/study.toml").rename("renamed.toml")
    run("a", "renamed.toml")
    OUT.rename("elsewhere")
    run("a", "renamed.toml", "elsewhere")
    monkeypatch.chdir(shutil.copytree(tmp_path / "project", tmp_path / "copy"))
    Path("renamed.toml").write_text("# edited again")
    assert run("a", "renamed.toml", "elsewhere") == ""


@pytest.mark.parametrize("path", ["parts/tmp/notes.txt", "parts/wheels/front.stl", "parts/a.txt"])
def test_a_folder_with_someones_own_parts_is_refused_even_by_force(path):
    (OUT / path).parent.mkdir(parents=True)
    (OUT / path).write_text("Mine.")
    assert_refused(f"did not write {OUT / path}", "a", force=True)


@pytest.mark.parametrize("name", [".nfs000000000a1b2c3d00000001", "._results.duckdb", ".DS_Store"])
def test_what_the_file_system_leaves_among_the_drafts_is_no_bar(name):
    run("a")
    (OUT / "parts/tmp" / name).touch()
    run("b")
    assert published(OUT) == ["b"]


def test_someones_own_database_is_refused_and_their_other_files_are_no_bar():
    OUT.mkdir(parents=True)
    (OUT / "notes.txt").write_text("Mine.")
    duckdb.connect(OUT / "results.duckdb").execute("CREATE TABLE mine (x INTEGER)").close()
    assert_refused("was not made from the work in this folder", "a")
    (OUT / "results.duckdb").unlink()
    run("a", prune=True)
    assert (OUT / "notes.txt").read_text() == "Mine."


@pytest.mark.parametrize("before", ["nothing", "a trial", "its parts, now deleted"])
def test_results_without_their_parts_are_kept(before):
    OUT.mkdir(parents=True)
    if before == "a trial":
        run("trial")
    run("from a GPU", out=(made := OUT if "deleted" in before else Path("gpu")))
    shutil.rmtree(made / "parts")
    (made / "results.duckdb").rename(OUT / "results.duckdb")
    assert_refused("was not made from the work in this folder", "trial")
    run("trial", force=True)
    assert [published(path) for path in (OUT, *copies())] == [["trial"], ["from a GPU"]]


def copy_over(target, worker):
    shutil.copy(FORMAT_1, target)
    return {}


def test_results_that_are_copied_in_during_a_run_are_kept():
    part = Part(copy_over, OUT / "results.duckdb")
    run_study(STUDY, OUT, stages=[Stage("copy", lambda *_: iter([[part]]), wanted=bool)])
    assert [path.read_bytes() for path in copies()] == [FORMAT_1.read_bytes()]


def test_a_users_own_table_in_the_results_is_kept_but_a_look_at_them_is_no_change():
    run("a")
    duckdb.connect(OUT / "results.duckdb").execute("FROM notes").close()
    assert run("a") == ""
    duckdb.connect(OUT / "results.duckdb").execute("CREATE TABLE mine (x INTEGER)").close()
    assert_refused("was not made from the work in this folder", "a")


def test_our_own_damaged_results_are_written_again():
    run("a")
    (OUT / "results.duckdb").write_bytes(b"cut off")
    assert "damaged" in run("a") and published(OUT) == ["a"]


def test_a_stop_between_the_record_and_the_results_leaves_the_folder_ours(monkeypatch):
    def sync(draft):
        if draft.name == "results.duckdb":
            raise OSError(28, "No space left on device")

    run("a")
    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space"):
        patch.setattr(writing, "sync", sync)
        run("b")
    assert published(OUT) == ["a"]
    run("b")
    assert published(OUT) == ["b"] and not copies()


def test_a_folder_from_before_records_is_accepted_for_its_study_and_its_results_are_kept():
    (OUT / "parts/tmp").mkdir(parents=True)
    shutil.copy(FORMAT_1, OUT / "results.duckdb")
    assert_refused("was not made from the work in this folder", "a", "quick")
    with duckdb.connect(FORMAT_1, read_only=True) as con:
        for stage, count in con.sql("SELECT stage, parts FROM stages").fetchall():
            for number in range(count):
                (part := OUT / "parts" / stage / f"{number:032x}").mkdir(parents=True)
                (part / "part.json").write_text("{}")
    assert_refused("holds the run of quick", "a")
    assert "An earlier version" in run("a", "quick", prune=True)
    assert [path.read_bytes() for path in copies()] == [FORMAT_1.read_bytes()]
    assert len(list(OUT.glob("parts/*/*"))) == 1 and run("a", "quick") == ""


@pytest.mark.parametrize("verb", ["run", "start"])
def test_an_out_that_is_no_folder_is_refused_at_once(command, verb):
    Path("taken").touch()
    assert command(verb, "quick", "--out", "x.duckdb")[0].endswith("Try --out x")
    assert "taken is a file" in command(verb, "quick", "--out", "taken")[0]
    assert not Path("x.duckdb").exists()


def test_the_page_loses_a_folder_that_another_study_takes_over():
    (page := OUT / PAGE).mkdir(parents=True)
    (own := OUT / "study.toml").write_text("# from the page")
    run("a", str(own))
    assert page.exists()
    run("b", force=True)
    assert not page.exists()
