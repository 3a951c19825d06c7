"""A run counts as running only while its process lives."""

import fcntl
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from toy_stages import STUDY, published, say, toy

from reasonscope.precompute.pipeline import run_study
from reasonscope.precompute.runtime import runner
from reasonscope.precompute.runtime.stage import Part, Stage
from reasonscope.store import Results, activity
from reasonscope.views import making

REACHED, GO_ON = threading.Event(), threading.Event()


def pause(_, worker):
    REACHED.set()
    GO_ON.wait(60)
    return say("late", worker)


def state(folder):
    with Results(folder) as results:
        return results.state()


def test_a_copy_made_in_the_middle_of_a_run_is_not_running(tmp_path, monkeypatch):
    def plan(study, results):
        yield [Part(pause, None)]

    def write(*arguments, write=runner.Run._write):
        write(*arguments)
        written.set()

    folder, copy, written = tmp_path / "run", tmp_path / "copy", threading.Event()
    monkeypatch.setattr(runner.Run, "_write", write)
    stages = [toy("first", "a"), Stage("long", plan, wanted=lambda study: True)]
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run_study, STUDY, folder, None, stages)
        try:
            assert REACHED.wait(60) and written.wait(60)
            assert state(folder) == "running"
            shutil.copytree(folder, copy)
            with Results(copy) as results:
                assert results.state() == "interrupted"
                assert list(making.stages(results).table["State"]) == ["done", "stopped"]
                assert "has not finished" in results.missing("long")
        finally:
            GO_ON.set()
    running.result()
    assert state(folder) == "finished" and activity.progress(folder) is None


def test_a_killed_process_is_not_running(tmp_path):
    code = """import pathlib, runpy, sys
activity = runpy.run_path(sys.argv[1])
with activity["working"](pathlib.Path(sys.argv[2])) as tell:
    tell(("sweep", 3, 8, 5))
    print(flush=True)
    input()"""
    argv = [sys.executable, "-c", code, activity.__file__, tmp_path]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert activity.is_running(tmp_path) and activity.progress(tmp_path) == ("sweep", 3, 8, 5)
        process.kill()
    assert not activity.is_running(tmp_path) and activity.progress(tmp_path) is None


def test_a_reader_who_is_looking_makes_no_run_fail_and_misleads_no_other(tmp_path, monkeypatch):
    run_study(STUDY, tmp_path, None, [toy("first", "a")])
    arrived, hold = threading.Event(), activity.hold
    monkeypatch.setattr(activity, "hold", lambda path: arrived.set() or hold(path))
    with ThreadPoolExecutor() as pool, (tmp_path / activity.WORKING).open("rb") as reader:
        fcntl.flock(reader, fcntl.LOCK_SH)
        assert not activity.is_running(tmp_path)
        running = pool.submit(run_study, STUDY, tmp_path, None, [toy("first", "b")])
        assert arrived.wait(60)
    running.result()
    assert published(tmp_path) == ["b"]
