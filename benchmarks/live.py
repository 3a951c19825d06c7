"""Live steering over HTTP, beside transformers' `generate` with a hook, in one run.

    python benchmarks/live.py MODEL [--random-weights] [--arms 3 32] [--compiled-peer]

Every request has a new prompt, vector and strengths, and comes from another process. Rates count
the new tokens of all arms, from sending the request to the last token, so the prompt is included.
"""

import json
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np
import torch
from harness import arguments, load
from torch._dynamo.utils import counters

from reasonscope.backend.engine import Engine
from reasonscope.backend.server.app import make_app
from reasonscope.backend.server.gateway import open_gateway
from reasonscope.clients.live_client import Backend

WORDS = "the a of red stone river because every never small runs under if then so".split()  # noqa: SIM905


def make_request(args, card, n_arms, rng):
    overhead = len(card.prompt([{"role": "user", "content": ""}]))
    words = card.encode(" ".join(rng.choice(WORDS, args.prompt_tokens)))
    text = card.decode(words[: args.prompt_tokens - overhead])
    return {
        "messages": [{"role": "user", "content": text}],
        "steering": [{"values": rng.normal(size=card.d_model).tolist(), "layer": args.layer}],
        "strengths": [0.0, *rng.uniform(-1, 1, n_arms - 1).tolist()],
        "max_tokens": args.new_tokens,
        "temperature": 0,
    }


def ask(url, body):
    """Seconds to the first token and to the last, and each arm's tokens."""
    start, first, tokens = time.perf_counter(), None, [[] for _ in body["strengths"]]
    for message in Backend(url).stream("/v1/arms", body):
        first = first or time.perf_counter() - start
        for news in message["arms"]:
            if "token" in news:
                tokens[news["arm"]].append(news["token"])
    return first, time.perf_counter() - start, tokens


def generate(card, network, body, added, **options):
    """Seconds, and each arm's tokens. `added` is the buffer that the hook reads."""
    start = time.perf_counter()
    ids = torch.tensor([card.prompt(body["messages"])] * len(added), device=network.device)
    added.copy_(torch.tensor(np.outer(body["strengths"], body["steering"][0]["values"]))[:, None])
    out = network.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=body["max_tokens"],
        do_sample=False,
        eos_token_id=None,
        **options,
    )
    tokens = out[:, ids.shape[1] :].tolist()
    return time.perf_counter() - start, tokens


def time_peer(card, network, layer, bodies, **options):
    """The median seconds, the first request being a warm-up; and the last one's tokens."""
    shape = len(bodies[0]["strengths"]), 1, card.d_model
    added = torch.zeros(shape, device=network.device, dtype=network.dtype)
    with network.model.layers[layer].register_forward_hook(
        lambda module, args, x: x + added if x.shape[1] == 1 else x
    ):
        runs = [generate(card, network, body, added, **options) for body in bodies]
    return statistics.median(seconds for seconds, _ in runs[1:]), runs[-1][1]


def agreement(card, network, layer, body, replies):
    """The share of tokens that a plain forced pass also ranks first. bf16 breaks near ties."""
    prompt = card.prompt(body["messages"])
    ids = torch.tensor([prompt + reply for reply in replies], device=network.device)
    added = torch.tensor(np.outer(body["strengths"], body["steering"][0]["values"]))[:, None]

    def hook(module, args, x):
        x[:, len(prompt) :] += added.to(x)

    with network.model.layers[layer].register_forward_hook(hook):
        best = network(ids, logits_to_keep=len(replies[0]) + 1).logits[:, :-1].argmax(-1)
    return round(float((best == ids[:, len(prompt) :]).float().mean()), 3)


def compilations():
    """torch's graphs, and the variants of our own Triton kernels."""
    names = "reasonscope.backend.kernels.triton_attention", "reasonscope.backend.kernels.matmul"
    kernels = [x for name in names if name in sys.modules for x in vars(sys.modules[name]).values()]
    caches = [cache for x in kernels for cache in getattr(x, "device_caches", {}).values()]
    return counters["stats"]["unique_graphs"] + sum(len(cache[0]) for cache in caches)


def time_ours(engine, requests):
    """For each number of arms, what `ask` gives for every request but the first."""
    spawn = multiprocessing.get_context("spawn")
    with open_gateway("127.0.0.1", 0) as gateway, ProcessPoolExecutor(1, spawn) as client:

        def serve(body):
            return client.submit(ask, gateway.url, body).result()

        client.submit(int).result()  # its imports
        start = time.perf_counter()
        gateway.app = make_app(engine, None)
        warm_up, compiled = time.perf_counter() - start, compilations()
        cold = {n: round(1000 * serve(bodies[0])[0]) for n, bodies in requests.items()}
        answers = {n: [serve(body) for body in bodies[1:]] for n, bodies in requests.items()}
    figures = {
        "warm_up_s": round(warm_up, 1),
        "first_token_ms_at_a_new_layer": cold,
        "compiled_after_warm_up": compilations() - compiled,
    }
    print("start", json.dumps(figures), flush=True)
    return answers


def main():
    parser = arguments(__doc__)
    parser.add_argument("--arms", type=int, nargs="+", default=[3, 32])
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--compiled-peer", action="store_true", help="also with a static cache")
    args = parser.parse_args()
    card, network = load(args)
    card = replace(card, stop_tokens=frozenset())  # replies of one length
    rng = np.random.default_rng(0)
    requests = {
        n: [make_request(args, card, n, rng) for _ in range(1 + args.repeats)] for n in args.arms
    }
    answers = time_ours(Engine(card, network, max_rows=128), requests)
    seconds = {n: statistics.median(total for _, total, _ in answers[n]) for n in answers}
    for n, bodies in requests.items():
        firsts = [1000 * first for first, _, _ in answers[n]]
        peer, theirs = time_peer(card, network, args.layer, bodies[-2:])
        replies = {"ours": answers[n][-1][2], "generate": theirs}
        figures = {
            "tokens_per_s": round(n * args.new_tokens / seconds[n]),
            "first_token_ms": round(statistics.median(firsts)),
            "slowest_first_token_ms": round(max(firsts)),
            f"time_over_{args.arms[0]}_arms": round(seconds[n] / seconds[args.arms[0]], 2),
            "generate_tokens_per_s": round(n * args.new_tokens / peer),
            "times_generate": round(peer / seconds[n], 2),
            "agreement": {
                who: agreement(card, network, args.layer, bodies[-1], tokens)
                for who, tokens in replies.items()
            },
        }
        print(f"{n} arms", json.dumps(figures), flush=True)
    if args.compiled_peer:
        n, static = args.arms[0], {"cache_implementation": "static"}
        peer, _ = time_peer(card, network, args.layer, requests[n][-3:], **static)
        print(f"{n} arms, compiled generate: {n * args.new_tokens / peer:.0f} tokens/s")


if __name__ == "__main__":
    main()
