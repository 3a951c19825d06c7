"""How jobs are shared among Ray's actors, with stand-ins for them. test_faults.py has real ones."""

import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

from reasonscope.precompute.runtime.cluster import Cluster, _start_here
from reasonscope.precompute.runtime.machine import PACKED
from reasonscope.precompute.runtime.stage import Part
from reasonscope.precompute.sweep.readout import read_out
from reasonscope.precompute.sweep.replies import write


class Listener:
    def __init__(self):
        self.jobs = []
        self.do = SimpleNamespace(remote=lambda job, files: self.jobs.append(job) or object())


def test_no_gpu_is_idle_while_another_has_jobs_of_two_queues(tmp_path):
    actors = [Listener() for _ in range(4)]
    cluster = Cluster(actors, tmp_path)
    for work in (write, read_out) * 2:
        cluster.start([Part(work, None, "model", packed=True)])
    assert [len(actor.jobs) for actor in actors] == [1] * 4
    for _ in range(5 * PACKED):
        cluster.start([Part(write, None, "model", packed=True)])
    assert [sum(job[0].work is write for job in actor.jobs) for actor in actors] == [PACKED] * 4


def test_lanes_on_the_same_prompts_go_to_one_gpu(tmp_path):
    actors = [Listener() for _ in range(3)]
    cluster = Cluster(actors, tmp_path)
    for label in "aabbac":
        cluster.start([Part(write, None, "model", packed=True, prompts=label)])
    assert ["".join(job[0].prompts for job in each.jobs) for each in actors] == ["aaa", "bb", "c"]


def test_a_private_cluster_still_finds_packages_installed_for_the_user(monkeypatch):
    ask, seen = [sys.executable, "-c", "import site; print(site.getuserbase())"], []
    ray = SimpleNamespace(init=lambda *args, **options: seen.append(subprocess.check_output(ask)))
    monkeypatch.setitem(sys.modules, "ray", ray)
    with ExitStack() as stack:
        _start_here(stack)
    assert seen == [subprocess.check_output(ask)]
