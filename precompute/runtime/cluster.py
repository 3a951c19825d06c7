"""Ray in the place of local threads: an actor, and so an engine, for each GPU.

Jobs carry their inputs and return their tables. Only the driver writes, so no disk is shared.
"""

import logging
import os
import re
import secrets
import site
import tempfile
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

from reasonscope.errors import UserError
from reasonscope.precompute.runtime.machine import Done, Job, Machine, Queue, queue
from reasonscope.study import Study

RESTARTS = 3
THREADS = 128  # of an actor; any further jobs wait in Ray


class Actor:
    def __init__(self, study: Study) -> None:
        self._files = tempfile.TemporaryDirectory()
        self._machine = Machine(study, Path(self._files.name))

    def do(self, job: Job, files: dict[str, Any]) -> Done:
        for name, reference in files.items():
            self._machine.keep(("file", name), partial(self._fetch, name, reference))
        return self._machine.do(job)

    def _fetch(self, name: str, reference: Any) -> None:
        import ray

        (self._machine.files / name).write_bytes(ray.get(reference))


class Cluster:
    def __init__(self, actors: Sequence[Any], files: Path) -> None:
        self._files = files
        self._sent: dict[str, Any] = {}
        self._actors = list(actors)
        self._waiting: dict[Queue, deque[Job]] = defaultdict(deque)
        self._running: dict[Any, tuple[Any, Job]] = {}  # by Ray's reference to the result

    def rows_run(self) -> int:
        """Unknown until a job ends."""
        return 0

    def start(self, job: Job) -> None:
        self._waiting[queue(job)].append(job)
        self._hand_out()

    def ended(self) -> Iterator[tuple[Job, Done | BaseException]]:
        """Ray restarts a killed actor and gives it its jobs again."""
        import ray
        from ray.exceptions import ActorUnschedulableError, RayActorError, RayTaskError

        while self._running:
            [ended], _ = ray.wait(list(self._running))
            actor, job = self._running.pop(ended)
            try:
                done = ray.get(ended)
            except (RayActorError, ActorUnschedulableError):  # gone for good: the others take over
                self._actors = [each for each in self._actors if each is not actor]
                self.start(job)
            except RayTaskError as error:
                yield job, error.cause if isinstance(error.cause, UserError) else error
            else:
                self._hand_out()
                yield job, done

    def cancel(self) -> None:
        self._waiting.clear()

    def _hand_out(self) -> None:
        if not self._actors:
            raise UserError("Every Ray worker has died. Check the cluster, then run again.")
        for line, jobs in self._waiting.items():
            while jobs and (actor := self._sharing(jobs[0]) or self._least_busy(line)) is not None:
                job = jobs.popleft()
                try:
                    self._running[actor.do.remote(job, self._send(job))] = actor, job
                except TypeError as error:  # Ray's error for what it cannot pickle
                    raise UserError(
                        "Your scorer or method reads a global that cannot be sent to Ray's "
                        "workers, such as a lock or an open file. Make it inside the function."
                    ) from error

    def _sharing(self, job: Job) -> Any:
        """The actor that is at work on the same prompts for another lane, however busy it is."""
        for actor, other in self._running.values() if job[0].prompts else ():
            if other[0].prompts == job[0].prompts and actor in self._actors:
                return actor
        return None

    def _least_busy(self, line: Queue) -> Any:
        """In this queue, and among equals in all queues. None if it is full on every actor."""
        here = Counter(actor for actor, job in self._running.values() if queue(job) == line)
        anywhere = Counter(actor for actor, _ in self._running.values())
        actor = min(self._actors, key=lambda each: (here[each], anywhere[each]))
        return actor if here[actor] < line.at_once else None

    def _send(self, job: Job) -> dict[str, Any]:
        import ray

        names = {name for part in job for name in part.files}
        for name in names - self._sent.keys():
            self._sent[name] = ray.put((self._files / name).read_bytes())
        return {name: self._sent[name] for name in names}


def _start_here(stack: ExitStack) -> None:
    """A private cluster, which listens on loopback and contacts nobody."""
    # Unless its home holds this file, a head node probes the clouds' metadata addresses.
    home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    workers_see = {"env_vars": {"HOME": str(Path.home())}}  # for the model cache
    # Ray reads the second as it is imported; on any system, 0 keeps it on loopback.
    private = {"HOME": str(home), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    private |= {"PYTHONUSERBASE": site.getuserbase()}  # `pip install --user` is under the real home
    private |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    with patch.dict(os.environ, private, RAY_USAGE_STATS_ENABLED="0"):
        import ray

        ray.init(
            "local",
            resources={"TPU": 0},  # a TPU would be looked up at a metadata address too
            include_dashboard=False,
            logging_level=logging.ERROR,
            runtime_env=workers_see,
        )


def _join(address: str) -> None:
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise UserError(
            f"Cannot join a Ray cluster at {address}. Give its head's HOST:PORT, or local."
        ) from error


@contextmanager
def cluster(address: str, study: Study, files: Path) -> Iterator[Cluster]:
    """`address` is a running cluster's, "local", or "local:N" for N workers on this machine."""
    if find_spec("ray") is None:
        raise UserError('--ray needs Ray. Install it with: pip install "ray>=2.61"')
    local = re.fullmatch(r"local(?::([1-9]\d*))?", address)
    with ExitStack() as stack:
        if local:
            _start_here(stack)
        else:
            _join(address)
        import ray

        stack.callback(ray.shutdown)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        on_gpus = study.device != "cpu" and any(node.get("GPU") for node in nodes)
        actors = []
        for node in nodes:
            gpus, cpus = node.get("GPU", 0) * on_gpus, node.get("CPU", 0)
            count = int(local[1]) if local and local[1] else int(gpus if on_gpus else cpus > 0)
            for _ in range(count):
                actor = ray.remote(Actor).options(
                    num_gpus=_share(gpus, count),
                    num_cpus=_share(cpus, count),
                    max_concurrency=THREADS,
                    max_restarts=RESTARTS,
                    max_task_retries=RESTARTS,
                )
                actors.append(actor.remote(study))
        yield Cluster(actors, files)


def _share(total: float, count: int) -> float:
    """Ray takes whole numbers, or a fraction below one."""
    return total // count or total / count * 0.99
