"""What the timing benchmarks share: their arguments, the model, a clock and their table."""

import argparse
import functools
import gc
import time
from typing import NamedTuple

import torch

from reasonscope.backend.model import load_network, read_card


def arguments(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a hub id, or a folder such as shapes.py writes")
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--layer", type=int, default=13, help="the steered one")
    parser.add_argument("--prompt-tokens", type=int, default=400)
    parser.add_argument("--new-tokens", type=int, default=128)
    return parser


def load(args):
    card = read_card(args.model)
    network = load_network(card, dtype=args.dtype, random_weights=args.random_weights)
    where = torch.cuda.get_device_name() if network.device.type == "cuda" else network.device
    print(f"{args.model} on {where}, {network.dtype}", flush=True)
    return card, network


def timed(work, *args, **options):
    """The result, and the seconds until the device has finished."""
    start = time.perf_counter()
    result = work(*args, **options)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


def release():
    gc.collect()
    torch.cuda.empty_cache()


class Hardware(NamedTuple):
    """What the device can do under a steady load."""

    flops: float  # a second, in large matrix products
    bandwidth: float  # bytes read a second


def measure_hardware(device, dtype):
    """Time products and reads for two seconds each, so that a GPU's clock has settled."""

    def rate(work, amount):
        def repeat(times):
            for _ in range(times):
                work()

        repeat(1)
        times = max(1, round(2 / timed(repeat, 1)[1]))
        return amount * times / timed(repeat, times)[1]

    side = 8192 if device.type == "cuda" else 2048
    square = torch.randn(side, side, device=device, dtype=dtype)
    memory = torch.ones(2**28, device=device, dtype=torch.int32)
    found = Hardware(rate(lambda: square @ square.T, 2 * side**3), rate(memory.max, memory.nbytes))
    print(f"Products: {found.flops / 1e12:.3g} TFLOP/s. Reads: {found.bandwidth / 1e9:,.0f} GB/s.")
    return found


def report(work, seconds, peers=None, count=None, unit="tokens", least=None, note=""):
    """Print one row of the table in docs/performance.md.

    `peers` gives each peer's seconds for the same work, and `least` the hardware's. With a `count`
    of the `unit`, times are shown as rates.
    """

    def show(seconds):
        value = count / seconds if count else seconds
        number = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        return f"{number} {unit}/s" if count else f"{number} s"

    peers = peers or {}
    others = "; ".join(f"{name}: {show(theirs)}" for name, theirs in peers.items())
    times = f"{min(peers.values()) / seconds:.1f}" if peers else ""
    share = f"{least / seconds:.0%}" if least else ""
    _header()
    print(f"| {work} | {show(seconds)} | {others} | {times} | {share} | {note} |", flush=True)


@functools.cache
def _header():
    print("\n| Work | Reasonscope | Peers | Times the best | Of the limit | Notes |")
    print("|---" * 6 + "|")
