"""A CPU's tiled products, and the threads that compute them."""

import subprocess
import sys

import pytest
import tiny
import torch
from batches import assert_equal_to_single_rows, mixed_rows

from reasonscope.backend.engine import Engine
from reasonscope.backend.kernels import linear
from reasonscope.backend.model.memory import weight_bytes

pytestmark = pytest.mark.skipif(
    not linear._tiles(torch.zeros(1)), reason="oneDNN has no kernels for this processor"
)


@pytest.mark.parametrize("family", ["llama", "qwen2"])  # the second has biases
def test_tiled_weights_give_transformers_results(family, monkeypatch):
    monkeypatch.setattr(linear, "_LEAST_TILED", 0)
    loaded = tiny.engine(family)
    engine = Engine(loaded.card, loaded.network, 0.1)
    assert not engine.plain_reason
    assert all(layer._tiled is not None for layer in engine._executor.stack._projections)
    assert_equal_to_single_rows(engine, mixed_rows(engine.card))


def test_tiled_weights_and_the_cache_stay_within_memory_gb(monkeypatch):
    monkeypatch.setattr(linear, "_LEAST_TILED", 0)
    loaded = tiny.engine()
    weights = weight_bytes(loaded.network)
    executor = Engine(loaded.card, loaded.network, 2 * weights / 1e9)._executor
    layers = [executor.stack._unembed, *executor.stack._projections]
    tiled = sum(layer.weight.nbytes for layer in layers if layer._tiled is not None)
    cache = executor.cache.n_cells * executor.cell_bytes
    assert 0 < tiled <= weights / 2 and tiled + cache + executor.working_bytes <= weights


THREADS = """
import threading, psutil, torch
from reasonscope.backend.model.devices import hand_over_cores
torch.set_num_threads(3)
count, x = psutil.Process().num_threads, torch.ones(2**20)
x.sum()
busy = count()
hand_over_cores(torch.device("cpu"))
while count() > busy - 2:
    pass
assert x.sum() == 2**20 and count() == busy
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems have another OpenMP")
def test_a_thread_that_hands_over_the_cores_loses_its_helpers_until_it_needs_them():
    subprocess.run([sys.executable, "-c", THREADS], check=True, timeout=90)
