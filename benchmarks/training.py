"""Training vectors: the trainer beside transformers with a hook, in one run.

    python benchmarks/training.py MODEL [--random-weights] [--vectors 1 16] [--memory-gb 24]

Each prompt has two answers of one token, and a step takes 32 prompts. Our time includes reading the
prompts, the KL term, and making every graph. transformers gets its best of several batch sizes,
with gradients summed up to a step and no KL term. It runs `--peer-prompts` once, and its time is
scaled to all the prompts and epochs. It fits one vector at a time.
"""

import numpy as np
import torch
from harness import arguments, load, release, report, timed

from reasonscope.backend.engine import Engine
from reasonscope.backend.model.anatomy import anatomy_of
from reasonscope.backend.model.devices import memory_cap
from reasonscope.backend.training.adam import Adam
from reasonscope.backend.training.blocks import Example, Reply
from reasonscope.backend.training.loss import Labels, stack
from reasonscope.backend.training.trainer import Trainer
from reasonscope.precompute.training.neutral import KL_EVERY, neutral_batches

STEP, ANSWERS = 32, (10, 11)


def ours(engine, prompts, layer, n_vectors, epochs):
    """The seconds spent reading the prompts, and fitting."""
    examples = [Example(prompt, [Reply([token]) for token in ANSWERS]) for prompt in prompts]
    pairs = [(2 * n + n % 2, 2 * n + 1 - n % 2) for n in range(STEP)]
    own = Labels.of(np.zeros(2 * STEP), pairs, traits=np.tile(np.eye(2), (STEP, 1)))
    labels = stack([own] * n_vectors, engine.device)
    adam = Adam.at_zero([[layer]] * n_vectors, {layer: 10.0}, engine.card.d_model, 0.03)
    adam = Adam(*(x.to(engine.device) for x in vars(adam).values()))

    def read():
        trainer = Trainer(engine, [layer], sum(map(len, prompts)), len(prompts[0]))
        texts = list(map(trainer.batch, neutral_batches(engine.card, {}, "last_prompt_token")))
        batches = [trainer.batch(examples[n : n + STEP]) for n in range(0, len(examples), STEP)]
        trainer.keep(texts + batches, n_vectors)
        return trainer, texts, batches

    def fit():
        with trainer:
            for step, batch in enumerate(batches * epochs, 1):
                gradient = trainer.gradient(batch, labels, adam.weights).weights
                if step % KL_EVERY == 0:
                    gradient += trainer.divergence(texts[step % len(texts)], adam.weights).weights
                adam.step(step, gradient)

    (trainer, texts, batches), reading = timed(read)
    return reading, timed(fit)[1]


def hooked(network, prompts, layer, size):
    """One epoch with transformers, `size` prompts at a time."""
    vector = torch.zeros(network.config.hidden_size, device=network.device, requires_grad=True)
    optimiser, ids = torch.optim.Adam([vector]), torch.tensor(prompts, device=network.device)
    last = (torch.arange(ids.shape[1], device=ids.device) == ids.shape[1] - 1)[:, None]

    def add(module, args, x):
        return x + (last * vector).to(x.dtype)

    with anatomy_of(network).blocks[layer].register_forward_hook(add):
        for step in ids.split(max(STEP, size)):
            for some in step.split(size):
                logits = network(some, use_cache=False, logits_to_keep=1).logits[:, -1].float()
                margins = logits[:, ANSWERS[0]] - logits[:, ANSWERS[1]]
                torch.nn.functional.softplus(margins).sum().backward()
            optimiser.step()
            optimiser.zero_grad()


def peer(network, prompts, layer, epochs, sizes, n_timed):
    """By batch size, the seconds that all the prompts and epochs would take."""
    seconds, some = {}, prompts[:n_timed]
    for size in sizes:
        try:
            hooked(network, some[: size if network.device.type == "cuda" else 1], layer, size)
            _, taken = timed(hooked, network, some, layer, size)
        except torch.OutOfMemoryError:
            break
        seconds[size] = taken * epochs * len(prompts) / len(some)
    return seconds


def main():
    parser = arguments(__doc__)
    parser.add_argument("--prompts", type=int, default=512, help="a multiple of 32")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--vectors", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--memory-gb", type=float, nargs="+", default=[None])
    parser.add_argument("--peer-prompts", type=int, default=64)
    parser.add_argument("--peer-batches", type=int, nargs="+", default=[2, 4, 8, 16, 32])
    args = parser.parse_args()
    card, network = load(args)
    shape = args.prompts, args.prompt_tokens
    prompts = np.random.default_rng(0).integers(card.config.vocab_size, size=shape).tolist()
    for memory_gb in args.memory_gb:
        with memory_cap(network.device, memory_gb):
            timing = args.peer_batches, args.peer_prompts
            theirs = peer(network, prompts, args.layer, args.epochs, *timing)
            size = min(theirs, key=theirs.get)
            release()
            engine = Engine(card, network, memory_gb)
            for n_vectors in args.vectors:
                reading, fitting = ours(engine, prompts, args.layer, n_vectors, args.epochs)
                report(
                    f"Training {n_vectors} at once"
                    + (f", in {memory_gb:g} GB" if memory_gb else ""),
                    reading + fitting,
                    {f"transformers at batch {size}": n_vectors * theirs[size]},
                    note=f"{reading:.1f} s of it reads the prompts",
                )
                release()
            del engine
            release()


if __name__ == "__main__":
    main()
