"""What the engine's benchmarks share: their arguments, the model and a clock."""

import argparse
import gc
import time

import torch

from reasonscope.backend.model import load_network, read_card


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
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
