"""Waiting for the engine, listening to it, and stopping it."""

import gc
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest
import tiny
import torch
import transformers
from serving import interruptible, wait_until

from reasonscope.backend.engine import Engine, load_engine
from reasonscope.backend.engine.taps import Keep
from reasonscope.backend.rows import Failed, Finished, Row, Sampling, Token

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


def test_a_listener_hears_each_step_once_for_all_its_tickets():
    engine, steps = new_engine(), []
    with engine.submitting:
        tickets = [engine.submit([row], (), steps.append) for row in SHORT]
    wait_until(lambda: len(steps) == 8)
    assert all({event.ticket for event in step} == set(tickets) for step in steps)
    for ticket, expected in zip(tickets, tokens(tiny.engine()), strict=True):
        *heard, end = (event for step in steps for event in step if event.ticket is ticket)
        assert [event.token for event in heard] == expected and isinstance(end, Finished)


def test_a_failed_ticket_or_listener_disturbs_no_other():
    engine, failed, heard = new_engine(), [], []
    with engine.submitting:
        engine.submit(ENDLESS, [Keep(("resid", 1), lambda x: 1 / 0)], failed.extend)
        unheard = engine.submit(ENDLESS, (), lambda events: 1 / 0)
        engine.submit(SHORT[:1], (), heard.extend)
    assert tokens(engine) == tokens(tiny.engine())
    wait_until(lambda: not engine.busy)
    assert isinstance(failed[-1], Failed) and isinstance(failed[-1].error, ZeroDivisionError)
    assert [event.token for event in heard if isinstance(event, Token)] == tokens(engine)[0]
    assert unheard.results == [None, None]


def test_an_interrupt_cancels_the_calls_rows_and_leaves_the_engine_usable():
    engine, passes = new_engine(), []

    def press_ctrl_c(x):
        passes.append(len(x))
        if len(passes) == 3:
            os.kill(os.getpid(), signal.SIGINT)
        return x

    with interruptible(), pytest.raises(KeyboardInterrupt):
        engine.run(ENDLESS, [Keep(("resid", 0), press_ctrl_c)])
    at_interrupt = len(passes)
    wait_until(lambda: not engine.busy)
    assert len(passes) <= at_interrupt + 1 and engine.rows_run == 0
    assert tokens(engine) == tokens(tiny.engine())


def test_a_dropped_engine_is_collected_and_its_thread_ends():
    tiny.engine()
    others = set(threading.enumerate())
    engine = new_engine()
    engine.cancel(engine.submit(ENDLESS, (), lambda events: None))
    alive, started = weakref.ref(engine), set(threading.enumerate()) - others
    [thread] = [thread for thread in started if thread.name == "engine"]
    del engine
    wait_until(lambda: (gc.collect(), alive())[1] is None and not thread.is_alive(), 10)


EXITS = """
import sys, threading
from reasonscope.backend.engine import load_engine
from reasonscope.backend.model import read_card
from reasonscope.backend.rows import Row, Sampling

idle, busy = (load_engine(read_card(sys.argv[1]), "cpu", memory_gb=0.05) for _ in range(2))
hours, started = [Row([5], (), Sampling(4000, stop=frozenset()))] * 10**4, threading.Event()
busy.submit(hours, (), lambda events: started.set())
threading.Thread(target=busy.run, args=(hours[:1],), daemon=True).start()
started.wait()
"""


@pytest.mark.slow
def test_python_exits_cleanly_with_an_idle_engine_and_a_busy_one():
    done = subprocess.run([sys.executable, "-c", EXITS, tiny.folder()], timeout=180)
    assert done.returncode == 0


def test_an_engine_made_in_inference_mode_is_as_fast_and_passes_gradients():
    card, x = tiny.engine().card, torch.ones(1, 2, 48, requires_grad=True)
    with torch.inference_mode():
        network = transformers.AutoModelForCausalLM.from_pretrained(tiny.folder())
        given, loaded = Engine(card, network, 0.05), load_engine(card, "cpu", memory_gb=0.05)
    assert given.plain_reason is loaded.plain_reason is None
    assert tokens(given) == tokens(loaded) == tokens(tiny.engine())
    logits = [each.network(inputs_embeds=x).logits[0, 1, 5] for each in (loaded, tiny.engine())]
    ours, theirs = (torch.autograd.grad(each, x) for each in logits)
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)
