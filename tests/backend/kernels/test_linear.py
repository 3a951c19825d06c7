"""A CPU's tiled products, and the threads that compute them."""

import os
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
    not linear.has_cpu_kernels(torch.float32), reason="oneDNN has no kernels for this processor"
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


def test_the_lens_has_its_gradient_with_tiled_weights(monkeypatch):
    monkeypatch.setattr(linear, "_LEAST_TILED", 0)
    loaded, resid = tiny.engine(), torch.linspace(-1, 1, 48).requires_grad_()
    engine, network = Engine(loaded.card, loaded.network, 0.1), loaded.network
    logits = engine.lens(resid), network.lm_head(network.model.norm(resid))
    torch.testing.assert_close(*(torch.autograd.grad(each[5], resid) for each in logits))


HELD_TO_AVX2 = """
import torch
from reasonscope.backend.kernels.linear import Joined
from reasonscope.backend.model.devices import has_bfloat16
assert not has_bfloat16(torch.device("cpu"))
for dtype in torch.float32, torch.bfloat16:
    layer, x = torch.nn.Linear(512, 512, dtype=dtype), torch.randn(3, 512, dtype=dtype)
    joined = Joined([layer])
    assert bool(joined.tile(1e9)) == (dtype == torch.float32)
    torch.testing.assert_close(joined(x), layer(x), atol=0.03, rtol=0)
"""


@pytest.mark.slow
def test_bfloat16_is_neither_chosen_nor_tiled_where_onednn_is_held_to_avx2():
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-c", HELD_TO_AVX2], check=True, timeout=90, env=environment)


MANY_BATCH_SIZES = """
import psutil, torch
from reasonscope.backend.kernels.linear import Joined
layer, x = Joined([torch.nn.Linear(512, 512)]), torch.zeros(900, 512)
assert layer.tile(1e9)
used = []
for sizes in range(900, 700, -1), range(700, 0, -1):
    for size in sizes:
        layer(x[:size])
    used.append(psutil.Process().memory_info().rss)
assert used[1] - used[0] < 50e6, used
"""


@pytest.mark.slow
def test_the_kernels_of_many_batch_sizes_do_not_pile_up_in_memory():
    environment = {name: x for name, x in os.environ.items() if "CACHE_CAPACITY" not in name}
    command = [sys.executable, "-c", MANY_BATCH_SIZES]
    subprocess.run(command, check=True, timeout=90, env=environment)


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
