"""Waiting for the engine, listening to it, and stopping it."""

from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest
import tiny
from serving import wait_until

from reasonscope.backend.engine import Engine
from reasonscope.backend.rows import Row, Sampling

SHORT = [Row([5, 6 + n], (), Sampling(8, stop=frozenset())) for n in range(3)]
ENDLESS = [Row([5, 6], (), Sampling(4000, stop=frozenset()))] * 2


def new_engine():
    shared = tiny.engine()
    return Engine(shared.card, shared.network, memory_gb=0.05)


def tokens(engine):
    return [end.tokens for end in engine.run(SHORT)]


def test_cancel_all_ends_every_waiting_call_and_leaves_the_engine_usable():
    engine = new_engine()
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(engine.run, ENDLESS) for _ in range(3)]
        wait_until(lambda: len(engine._awaited) == 3)
        engine.cancel_all()
    for call in calls:
        with pytest.raises(CancelledError):
            call.result()
    assert tokens(engine) == tokens(tiny.engine())
    assert engine.rows_run == len(SHORT) and not engine.busy
