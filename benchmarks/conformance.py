"""Compare Reasonscope with plain transformers hooks, on a tiny model of every decoder family.

    python benchmarks/conformance.py [--device cuda] [--dtype bfloat16] [--out FILE] [FAMILY ...]

Reasonscope runs rows of different lengths in one batch, each steered by its own vector. The oracle
loads the model again, and runs each row alone through `generate` and `forward` with forward hooks.
It shares no code with Reasonscope. The exit status is 1 if any family fails.
"""

import argparse
import contextlib
import sys
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from reasonscope.backend.analysis.likelihood import option_logprobs
from reasonscope.backend.engine import load_engine
from reasonscope.backend.engine.taps import Mean
from reasonscope.backend.model import read_card
from reasonscope.backend.rows import Edit, Row, Sampling
from reasonscope.errors import UserError

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
import families

PROMPT_LENGTHS, NEW_TOKENS = (3, 17, 41), 8  # the tiny models' windows are 12 tokens
STEERED, POOLED = 0, 1  # layers
OPTIONS = [[40], [41], [50, 60, 70]]
# These have no residual stream with an entry for each token, so they must be refused on loading.
REFUSED = {"cpmant", "hrm_text", "inkling2_text", "reformer"}


class Errors(NamedTuple):
    """The largest differences from the oracle, over all rows."""

    tokens: float  # how far our token's logit is below the best, where the replies first differ
    pooled: float  # of the mean activation over the reply, as a share of its length
    readout: float  # of an option's log-probability


# Half precision rounds at every step, and now and then sends a token to another expert.
LIMITS = {"float32": Errors(1e-3, 1e-3, 1e-3), "bfloat16": Errors(0.5, 0.1, 0.5)}
LIMITS["float16"] = LIMITS["bfloat16"]


class Oracle:
    """transformers' own model, steered by a forward hook from the first token of the reply."""

    def __init__(self, folder, device, dtype, n_layers):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=getattr(torch, dtype), attn_implementation="eager"
        ).to(device)
        lists = (x for x in self.model.modules() if isinstance(x, torch.nn.ModuleList))
        self.blocks = next(blocks for blocks in lists if len(blocks) == n_layers)

    def _streams(self, output):
        """A view of a block's output as [pos, stream, d_model]. Few models have several streams."""
        x, config = output if torch.is_tensor(output) else output[0], self.model.config
        if config.model_type == "gemma3n_text":  # which has its streams first
            x = x.movedim(0, 2)
        return x[0].view(x.shape[1], -1, config.hidden_size)

    @contextlib.contextmanager
    def _steering(self, vector, reply_lengths):
        """Each forward pass takes the length of the reply so far from `reply_lengths`."""

        def steer(block, args, output):
            x = self._streams(output)
            x[max(0, len(x) - next(reply_lengths)) :] += vector.to(x.device)

        with torch.no_grad(), self.blocks[STEERED].register_forward_hook(steer):
            yield

    def generate(self, prompt, vector, n_tokens=NEW_TOKENS):
        """The greedy reply, and the logits at each of its steps."""
        ids = torch.tensor([prompt], device=self.model.device)
        with self._steering(vector, iter(range(n_tokens))):
            out = self.model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=n_tokens,
                do_sample=False,
                eos_token_id=None,
                output_logits=True,
                return_dict_in_generate=True,
            )
        return out.sequences[0, len(prompt) :].tolist(), torch.cat(out.logits).float().cpu()

    def read(self, prompt, reply, vector):
        """The log-probability of a reply, and the mean activation over all but its last token."""
        ids, kept = torch.tensor([prompt + reply[:-1]], device=self.model.device), []
        n_fed = len(reply) - 1

        def keep(block, args, output):
            x = self._streams(output)
            kept.append(x[len(x) - n_fed :].float().mean((0, 1)).cpu())

        with self._steering(vector, iter([n_fed])), self.blocks[POOLED].register_forward_hook(keep):
            logits = self.model(ids, use_cache=False).logits[0, -len(reply) :].float().cpu()
        return logits.log_softmax(-1)[range(len(reply)), reply].sum(), kept[0]


def compare(engine, oracle):
    """The Errors of an engine, on a batch of steered rows."""
    draw = torch.Generator().manual_seed(0)
    prompts = [torch.randint(3, 259, (n,), generator=draw).tolist() for n in PROMPT_LENGTHS]
    vectors = torch.randn(len(prompts), engine.card.d_model, generator=draw)
    rows = [
        Row(prompt, (), Sampling(NEW_TOKENS, stop=frozenset()), (Edit(("resid", STEERED), vector),))
        for prompt, vector in zip(prompts, vectors, strict=True)
    ]
    means = Mean(("resid", POOLED))
    replies = [end.tokens for end in engine.run(rows, [means])]
    readouts = option_logprobs(engine, rows, [OPTIONS] * len(rows))
    errors = []
    for n, (prompt, vector, reply) in enumerate(zip(prompts, vectors, replies, strict=True)):
        tokens, logits = oracle.generate(prompt, vector)
        step = next((i for i in range(NEW_TOKENS) if tokens[i] != reply[i]), 0)
        pooled = oracle.read(prompt, reply, vector)[1]
        readout = torch.stack([oracle.read(prompt, option, vector)[0] for option in OPTIONS])
        errors.append(
            [
                logits[step, tokens[step]] - logits[step, reply[step]],
                (means.take(n) - pooled).norm() / pooled.norm(),
                (readouts[n] - readout).abs().max(),
            ]
        )
    return Errors(*torch.tensor(errors).amax(0).tolist())


class Outcome(NamedTuple):
    family: str
    path: str  # "fast", "plain", "refused", or "error"
    reason: str  # why it is not on the fast engine
    errors: Errors | None
    passed: bool


def conform(family, device="cpu", dtype="float32"):
    """Load a family's tiny model as a user would, and return its Outcome."""
    try:
        folder = families.folder(family)
        engine = load_engine(read_card(folder), device, dtype, max_rows=8)
        errors = compare(engine, Oracle(folder, device, dtype, engine.card.n_layers))
    except Exception as error:
        if family in REFUSED and isinstance(error, UserError):
            return Outcome(family, "refused", "it has no residual stream to steer", None, True)
        cause = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        return Outcome(family, "error", cause, None, False)
    passed = all(error <= limit for error, limit in zip(errors, LIMITS[dtype], strict=True))
    reason = engine.plain_reason
    return Outcome(family, "plain" if reason else "fast", reason or "", errors, passed)


def table(outcomes):
    """Markdown, with a row for the families that ran in the same way for the same reason."""
    groups = {}
    for each in outcomes:
        groups.setdefault((not each.passed, each.path, each.reason), []).append(each)
    lines = ["| Path | Why | Families | Tokens | Pooled | Readout |", "|---" * 6 + "|"]
    for (failed, path, reason), group in sorted(groups.items()):
        columns = zip(*(each.errors for each in group if each.errors), strict=True)
        largest = " | ".join([f"{x:.0e}" if x else "0" for x in map(max, columns)] or ["-"] * 3)
        names = ", ".join(each.family for each in group)
        label = f"{'FAILED: ' * failed}{path} ({len(group)})"
        lines.append(f"| {label} | {reason} | {names} | {largest} |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=families.FAMILIES, metavar="FAMILY")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=LIMITS)
    parser.add_argument("--out", type=Path, help="a file for the table")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    outcomes = []
    for family in args.families:
        outcomes.append(last := conform(family, args.device, args.dtype))
        errors = " ".join(f"{error:.0e}" for error in last.errors or ())
        print(family, last.path, "ok" if last.passed else "FAILED", errors, last.reason, flush=True)
    print(text := table(outcomes))
    if args.out:
        args.out.write_text(text + "\n", encoding="utf-8")
    sys.exit(not all(each.passed for each in outcomes))


if __name__ == "__main__":
    main()
