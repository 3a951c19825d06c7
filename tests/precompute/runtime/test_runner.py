"""The runner, on toy stages that need no model."""

import io
import re
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from toy_stages import CALLS, STUDY, published, say, toy

from reasonscope.errors import UserError
from reasonscope.precompute.pipeline import run_study
from reasonscope.precompute.runtime import runner
from reasonscope.precompute.runtime.folder import Folder
from reasonscope.precompute.runtime.machine import JOB_ROWS, Machine, pack
from reasonscope.precompute.runtime.progress import Bar
from reasonscope.precompute.runtime.stage import Part, Stage, digest, ready
from reasonscope.store import Results


@pytest.fixture(autouse=True)
def _no_calls_yet():
    CALLS.clear()


def echo(name, needs, uses=()):
    def plan(study, results):
        seen = results.column("SELECT message FROM notes ORDER BY 1")
        yield [Part(say, f"{name}({','.join(seen)})")]

    return Stage(name, plan, needs, wanted=lambda study: True, uses=uses)


def run(out, *stages, only=None):
    CALLS.clear()
    run_study(STUDY, out, only, stages)
    return published(out)


def states(out):
    with Results(out) as results:
        return {row["stage"]: row["state"] for row in results.rows("FROM stages")}


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_change_recomputes_only_what_follows_and_stale_parts_are_not_published(tmp_path):
    out = tmp_path / "a=b [it's]*"
    rest = toy("other", "x"), echo("after", ("first",))
    assert run(out, toy("first", "a", "b"), *rest) == ["a", "after(a,b)", "b", "x"]
    assert run(out, toy("first", "a", "c"), *rest) == ["a", "after(a,c)", "c", "x"]
    assert CALLS == ["c", "after(a,c)"]
    assert run(out, toy("first", "a", "b"), *rest) == ["a", "after(a,b)", "b", "x"]
    assert CALLS == []


def test_only_runs_a_stage_with_its_needs_and_keeps_other_finished_stages(tmp_path):
    stages = toy("first", "a"), toy("other", "x"), echo("after", ("first",))
    assert run(tmp_path, *stages, only="other") == ["x"]
    assert states(tmp_path) == {"first": "stopped", "other": "done", "after": "stopped"}
    with Results(tmp_path) as results:
        assert results.missing("other") is None
        assert results.missing("after").endswith(f"--out {tmp_path} --only after")
    assert run(tmp_path, *stages, only="after") == ["a", "after(a)", "x"]
    assert CALLS == ["a", "after(a)"]
    with pytest.raises(UserError, match="Choose from: first, other, after"):
        run(tmp_path, *stages, only="frist")


def test_a_round_sees_the_rounds_before_it_and_nothing_later(tmp_path):
    def plan(study, results):
        while (count := results.value("SELECT count(*) FROM notes")) < 3:
            yield [Part(say, str(count))]

    stage = Stage("count", plan, wanted=lambda study: True)
    assert run(tmp_path, stage) == run(tmp_path, stage) == ["0", "1", "2"]
    assert CALLS == []


def say_after(texts, worker):
    wait_for(lambda: texts[0] in CALLS)
    return say(texts[1], worker)


def test_lanes_overtake_each_other_but_see_and_publish_as_if_they_did_not(tmp_path):
    def plan(study, results):
        def lane(name, first):
            yield [first]
            yield from echo(name, ()).plan(study, results)

        yield [Part(say, "a")]
        yield [lane("slow", Part(say_after, ("fast(a,f)", "s"))), lane("fast", Part(say, "f"))]
        yield from echo("end", ()).plan(study, results)

    lanes = ["s", "slow(a,s)", "f", "fast(a,f)"]
    for calls in (6, 0):
        run(tmp_path, Stage("lanes", plan, wanted=lambda study: True))
        assert len(CALLS) == calls
        with Results(tmp_path) as results:
            found = results.column("SELECT message FROM notes")
        assert found == ["a", *lanes, f"end(a,{','.join(sorted(lanes))})"]


def test_after_a_failure_running_parts_are_kept_and_no_more_begin(tmp_path, monkeypatch):
    cancel = Machine.cancel
    monkeypatch.setattr(Machine, "cancel", lambda self: (cancel(self), CALLS.append("failed")))

    def lane():
        yield [Part(say_after, ("failed", "running"))]
        yield [Part(say, "later")]

    def plan(study, results):
        yield [lane(), Part(say, "wrong")]

    with pytest.raises(UserError, match="That is wrong"):
        run(tmp_path, toy("first", "a"), Stage("lanes", plan, wanted=lambda study: True))
    assert published(tmp_path) == ["a", "running"]


def test_a_failed_stage_holds_up_only_those_that_need_it(tmp_path):
    stages = toy("first", "a"), toy("bad", "wrong"), echo("after", ("bad",)), toy("other", "x")
    with pytest.raises(UserError, match="That is wrong"):
        run(tmp_path, *stages)
    assert published(tmp_path) == ["a", "x"]
    assert list(states(tmp_path).values()) == ["done", "failed", "stopped", "done"]


def test_a_stage_goes_on_without_one_that_it_only_uses_and_takes_it_up_later(tmp_path):
    def stages(text):
        extra = toy("sae", text, needs=("first",)), toy("refine", "r", needs=("sae",))
        return toy("first", "a"), *extra, echo("ask", ("first",), ("refine",)), echo("end", ["ask"])

    run(tmp_path / "resumed", *stages("wrong"), only="first")
    for out in (tmp_path / "fresh", tmp_path / "resumed"):
        with pytest.raises(UserError, match="That is wrong"):
            run(out, *stages("wrong"))
        assert published(out) == ["a", "ask(a)", "end(a,ask(a))"]
    mended = run(out, *stages("s"), only="end")
    assert mended == ["a", "ask(a,r,s)", "end(a,ask(a,r,s),r,s)", "r", "s"]


def test_a_mistake_in_the_first_stage_stops_the_run_and_leaves_the_results_alone(tmp_path):
    run(tmp_path, toy("first", "a"))
    with pytest.raises(UserError, match="That is wrong"):
        run(tmp_path, toy("first", "b", "wrong"), toy("other", "x"))
    assert (published(tmp_path), sorted(CALLS)) == (["a"], ["b", "wrong"])


def test_an_unfinished_part_is_published_and_done_again(tmp_path):
    for _ in range(2):
        assert run(tmp_path, toy("first", "again")) == CALLS == ["again"]


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("notes.parquet", lambda whole: whole[:100]),
        ("notes.parquet", lambda whole: whole.replace(b"apple", b"ample")),
        ("part.json", lambda whole: whole.replace(b"tokens", b"tokems")),
    ],
)
def test_a_damaged_part_is_computed_again(tmp_path, name, damage):
    run(tmp_path, toy("first", "apple"))
    [file] = tmp_path.glob(f"parts/first/*/{name}")
    file.write_bytes(damage(file.read_bytes()))
    assert run(tmp_path, toy("first", "apple")) == CALLS == ["apple"]


def read_file(name, worker):
    return say(worker.file(name).read_text(), worker)


def test_files_pass_between_parts_and_are_remade_if_deleted(tmp_path):
    def plan(study, results):
        yield [ready({"big.bin": b"weights"})]
        yield [Part(read_file, "big.bin", files=("big.bin",))]

    stage = Stage("files", plan, wanted=lambda study: True)
    assert run(tmp_path, stage) == ["weights"]
    (tmp_path / "files/big.bin").unlink()
    run(tmp_path, stage)
    assert (tmp_path / "files/big.bin").read_bytes() == b"weights"


def test_parts_of_other_settings_are_kept_until_a_finished_study_is_pruned(tmp_path):
    def stages(text):
        def plan(study, results):
            yield [ready({f"{text}.bin": b"x" * 5000, "both.bin": b"x"}), Part(say, text)]

        return Stage("files", plan, wanted=lambda study: True), echo("after", ("files",))

    def said(text, **options):
        CALLS.clear()
        said = []
        run_study(STUDY, tmp_path, stages=stages(text), say=said.append, **options)
        return "\n".join(said)

    assert "prune" not in said("a")
    (tmp_path / "files/mine.txt").write_text("The user's own.")
    assert "Nothing was pruned" in said("b", only="files", prune=True)
    assert re.search(r"Kept \d\.\d kB .* --prune", said("b"))
    assert "Deleted" in said("a", prune=True) and CALLS == []
    assert {file.name for file in tmp_path.glob("files/*")} == {"a.bin", "both.bin", "mine.txt"}
    assert len(list(tmp_path.glob("parts/*/*"))) == 3
    assert said("a") == "" and published(tmp_path) == ["a", "after(a)"]


def test_a_part_that_runs_out_of_memory_gets_one_line(tmp_path):
    def greedy(_, worker):
        raise torch.OutOfMemoryError

    stage = Stage("big", lambda *_: iter([[Part(greedy, None)]]), wanted=lambda study: True)
    with pytest.raises(UserError, match=r"^This stage needs more memory.*max_rows"):
        run(tmp_path, stage)


def test_pages_fill_in_during_a_stage(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "PUBLISH_SECONDS", 0)
    seen = []

    def look(_, worker):
        wait_for((tmp_path / "results.duckdb").exists)
        seen.append((published(tmp_path), states(tmp_path)))
        return {}

    def plan(study, results):
        yield [Part(say, "early")]
        yield [Part(look, None)]

    run(tmp_path, Stage("long", plan, wanted=lambda study: True))
    assert seen == [(["early"], {"long": "running"})]


def test_a_second_writer_is_refused(tmp_path):
    run(tmp_path, toy("first", "a"))
    with Folder(tmp_path).locked(), ThreadPoolExecutor() as other:
        error = other.submit(run, tmp_path, toy("first", "b")).exception()
    assert "Another run is writing" in str(error)
    assert published(tmp_path) == ["a"]


@pytest.mark.parametrize("pieces", [1, 8], ids=["saving a part", "publishing"])
def test_a_full_disk_is_named_and_leaves_the_published_file_whole(tmp_path, pieces):
    run(tmp_path, toy("first", "a"))
    room = 2**23
    rng = np.random.default_rng(0)
    big = toy("first", *(rng.bytes(3 * room // 2 // pieces).hex() for _ in range(pieces)))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(UserError, match=r"^Cannot write to .*finished work is kept\.$"):
            run(tmp_path, big)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert published(tmp_path) == ["a"]
    assert len(run(tmp_path, big)) == pieces
    assert len(CALLS) == (pieces == 1)


def test_readers_never_fail_during_a_publish(tmp_path):
    run(tmp_path, toy("first", "0a", "0b"))
    first = Results(tmp_path)
    finished = threading.Event()

    def read():
        seen = set()
        while not finished.wait(0.02):
            seen.add(tuple(published(tmp_path)))
        return seen

    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(read) for _ in range(2)]
        try:
            for n in (1, 2, 3):
                run(tmp_path, toy("first", f"{n}a", f"{n}b"))
        finally:
            finished.set()
    seen = set().union(*(reader.result() for reader in readers))
    assert seen and seen <= {(f"{n}a", f"{n}b") for n in range(4)}
    assert sorted(first.column("SELECT message FROM notes")) == ["0a", "0b"]


def test_the_bar_follows_the_engine_between_jobs_and_gives_the_time_left(monkeypatch):
    rows, shown = [500], io.StringIO()
    shown.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", shown)
    with Bar("sweep", lambda: rows[0], True, planned=100):
        rows[0] = 525
        wait_for(lambda: "left" in shown.getvalue())
    spent, left = re.search(r"25/100 00:(\d+) spent, 00:(\d+) left", shown.getvalue()).groups()
    assert 3 * int(spent) <= int(left) <= 3 * int(spent) + 3


def test_packing_fills_jobs_and_keeps_a_prompts_arms_together():
    half = JOB_ROWS // 2
    parts = [
        Part(say, n, size=half, packed=True, prompts=label) for n, label in enumerate("aaabcd")
    ]
    jobs = pack([*parts, Part(say, 6), Part(say, 7)])
    assert [[part.inputs for part in job] for job in jobs] == [[0, 1, 2], [3, 4], [5], [6], [7]]


def test_a_key_follows_the_contents_of_arrays_and_refuses_opaque_objects():
    x = np.arange(6.0).reshape(2, 3)
    assert digest(x) == digest(np.asfortranarray(x)) != digest(x.reshape(3, 2))
    assert digest(x) != digest(x + 1e-9)
    with pytest.raises(TypeError, match="plain data"):
        digest(object())


def test_lanes_have_their_own_jobs_and_a_mistake_in_one_loses_no_other(tmp_path):
    both_running = threading.Barrier(2, timeout=30)

    def say_all(texts, worker):
        both_running.wait()
        return [say(text, worker) for text in texts]

    def lane(text):
        yield [Part(say_all, text, packed=True)]
        if text == "x":
            raise UserError("That is wrong.")

    stage = Stage("lanes", lambda *_: iter([[lane("x"), lane("y")]]), wanted=lambda study: True)
    with pytest.raises(UserError, match="That is wrong"):
        run(tmp_path, stage)
    assert len(list(tmp_path.glob("parts/lanes/*"))) == 2


def test_a_stage_that_made_nothing_prints_no_line(tmp_path):
    said, idle = [], Stage("idle", lambda *_: iter([[ready({})]]), wanted=lambda study: True)
    run_study(STUDY, tmp_path, stages=[toy("first", "a"), idle], say=said.append)
    assert [line.split()[0] for line in said] == ["first"] and states(tmp_path)["idle"] == "done"
