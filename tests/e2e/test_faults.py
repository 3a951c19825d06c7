"""Processes are killed in the middle of a study, which must still end with the same results."""

import multiprocessing
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from reasonscope.precompute.pipeline import run_study
from reasonscope.precompute.runtime import machine
from reasonscope.precompute.runtime.stage import Part, Stage, card_of, ready
from reasonscope.store import Results
from reasonscope.study.files import load_study

KILLS = 20
STUDY = """
model = "{model}"
layer = 1
strengths = [-0.5, 0.5]
max_new_tokens = 6
samples = 2
device = "cpu"
memory_gb = 0.1
extraction = {{ samples = 3, min_pairs = 2, steps = 20 }}
tasks.abductive = {{ puzzles = "abductive", train = 12, dev = 4, test = 6 }}
contrasts.tone = {{ positive = ["So gloomy."], negative = ["So sunny!"], tasks = ["abductive"] }}
"""


@pytest.fixture(scope="module")
def folder(talker, tmp_path_factory):
    """Holds the study and an unbroken run of it."""
    folder = tmp_path_factory.mktemp("faults")
    (folder / "study.toml").write_text(STUDY.format(model=talker))
    run(folder, "unbroken")
    return folder


def run(folder, out, **options):
    run_study(load_study(folder / "study.toml"), folder / out, "sweep", **options)


def assert_same_results(ours, unbroken):
    with Results(ours) as a, Results(unbroken) as b:
        for table in ("generations", "pairs", "effects", "notes"):
            assert a.rows(f"FROM {table} ORDER BY ALL") == b.rows(f"FROM {table} ORDER BY ALL")
        for name, vector in b.vectors().items():
            assert a.vectors()[name].weights[1] == pytest.approx(vector.weights[1], abs=1e-4)


def finished_parts(out):
    found = (path for path in out.glob("parts/*/*/part.json") if path.parts[-3] != "tmp")
    return {(path, path.stat().st_mtime_ns) for path in found}


def run_for(folder, out, cpu_seconds):
    """In a fork, which is killed after so much CPU time. Gives the time if it ended sooner."""
    child = multiprocessing.get_context("fork").Process(target=run, args=(folder, out))
    child.start()
    process, used = psutil.Process(child.pid), 0.0
    while child.is_alive():
        if (used := sum(process.cpu_times()[:2])) > cpu_seconds:
            child.kill()
            child.join()
        time.sleep(0.02)
    assert child.exitcode in (0, -9)
    return used if child.exitcode == 0 else None


def kill_and_resume(folder):
    """Forks after the imports, so that the kills land in the run and not in them."""
    import torch._dynamo  # noqa: F401

    import reasonscope.precompute.pipeline  # noqa: F401

    # This fills the caches of the schema and the model's card, and starts no thread pool.
    run_study(load_study(folder / "study.toml"), folder / "warm", "items")
    assert card_of(load_study(folder / "study.toml")).parameters
    whole = run_for(folder, "timed", float("inf"))
    rng, kills, midway = random.Random(0), 0, 0
    while kills < KILLS:
        out, kept = folder / f"broken-{kills}", set()
        # Moments grow later, so that each run is killed several times before it ends.
        for moment in [*sorted(rng.uniform(0.1, 0.6) * whole for _ in range(7)), float("inf")]:
            ended = run_for(folder, out.name, moment) is not None
            assert kept <= finished_parts(out), "a finished part was lost or recomputed"
            kept = finished_parts(out)
            if ended:
                break
            kills, midway = kills + 1, midway + bool(kept)
            if (out / "results.duckdb").exists():
                with Results(out) as results:
                    assert results.rows("FROM stages")
        assert_same_results(out, folder / "unbroken")
    assert midway >= KILLS // 2


def fatal_once(marker, worker):
    if not os.path.exists(marker):
        Path(marker).write_text(worker.file("sent.bin").read_text())
        os.kill(os.getpid(), 9)
    return {}


def on_ray(folder):
    from reasonscope.precompute.pipeline import STAGES

    def plan(study, results):
        """The generate stage, with a part among its first that kills its worker."""
        yield [ready({"sent.bin": b"from the driver"})]
        rounds = generate.plan(study, results)
        parts = next(rounds)
        parts.insert(1, Part(fatal_once, str(folder / "killed"), study.model, files=("sent.bin",)))
        yield parts
        yield from rounds

    machine.JOB_ROWS = 8  # so that both workers have jobs
    [generate] = [stage for stage in STAGES if stage.name == "generate"]
    stages = [Stage("generate", plan, s.needs) if s is generate else s for s in STAGES]
    run(folder, "ray", stages=stages, ray="local:2")


def in_fresh_process(function, folder):
    subprocess.run([sys.executable, __file__, function.__name__, folder], check=True, timeout=900)


@pytest.mark.slow
def test_kill_9_at_random_moments_then_resume(folder):
    in_fresh_process(kill_and_resume, folder)
    assert list(folder.glob("broken-*/results.duckdb"))


@pytest.mark.slow
def test_two_ray_workers_equal_one_process_though_one_is_killed(folder):
    in_fresh_process(on_ray, folder)
    assert (folder / "killed").read_text() == "from the driver"
    assert_same_results(folder / "ray", folder / "unbroken")


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
