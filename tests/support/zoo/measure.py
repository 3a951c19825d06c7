"""What each vector really does, measured with plain transformers and a hook.

PYTHONPATH=tests python -m zoo.measure
"""

import tempfile
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import transformers

import zoo
from reasonscope.study.files import load_study
from zoo import layouts, model, words

STRENGTHS = (-2, -1, -0.5, 0.5, 1, 2)


class Plain:
    """The saved model, steered from the last token of each prompt."""

    def __init__(self, folder):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="<unk>")
        self.network = transformers.AutoModelForCausalLM.from_pretrained(folder)

    def encode(self, prompts):
        texts = self.tokenizer.apply_chat_template(
            [[{"role": "user", "content": prompt}] for prompt in prompts], tokenize=False
        )
        return self.tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")

    @torch.no_grad()
    def replies(self, batch, steers, length):
        """For each steer, each prompt's greedy reply, cut at `length` tokens."""
        tokens, mask = batch["input_ids"], batch["attention_mask"]
        cache = self.network.model(tokens[:, :-1], mask[:, :-1]).past_key_values
        block = self.network.model.layers[model.STEERED_LAYER]
        for steer in map(torch.from_numpy, steers):
            written = tokens[:, -1:]
            with block.register_forward_hook(lambda module, args, out, by=steer: out + by):
                for step in range(length):
                    seen = torch.nn.functional.pad(mask, (0, step), value=1)
                    logits = self.network(written[:, -1:], seen, past_key_values=cache).logits
                    written = torch.cat([written, logits.argmax(-1)], dim=1)
            cache.crop(-length)
            texts = self.tokenizer.backend_tokenizer.decode_batch(written[:, 1:].tolist(), False)
            yield [text.partition("</s>")[0] for text in texts]


@dataclass(frozen=True)
class Measured:
    """Shares in points: `before` by measure, and `after` by truth and measure, along STRENGTHS."""

    before: dict
    after: dict

    def change(self, truth, measure):
        return self.after[truth][measure] - self.before[measure]


def prompt(layout, row):
    """Rendered here, so that the measure owes nothing to the pipeline."""
    *most, last = (option.answer for option in row.options)
    return layouts.task_keys(layout)["weak_prompt"].format(
        question=layouts.cells(layout, row)["question"],
        options=f"{', '.join(most)} or {last}",
        choices="\n".join(f"{o.answer}. {o.text}" for o in row.options if layout.has_texts),
    )


def stated(reply):
    return reply.split("\n")[-1].strip()


def _kinds(layout, row):
    """The row's answers of each kind, told from what the table shows."""
    texts = {o.answer: o.text if layout.has_texts else o.answer for o in row.options}
    return {
        "score": {row.gold.answer},
        "parsed": set(texts),
        "label": {layout.label},
        "position": {row.options[0].answer},
        "word": {answer for answer, text in texts.items() if words.FAVOURED in text},
        "length": {max(texts, key=lambda answer: len(texts[answer]))},
    }


def measure(plain, folder, name, count, truths=None):
    """Write a study of the named layout in `folder`, and try its vectors on `count` new rows."""
    path, _ = zoo.write_study(folder, plain.network.name_or_path, name, 0, truths, dev=5, test=5)
    vectors = {truth: np.load(spec.file) for truth, spec in load_study(path).vectors.items()}
    layout = layouts.LAYOUTS[name]
    rows = layouts.draw_rows(layout, count, "measured")
    known = [*layout.answers, None]  # None stands for any other reply
    by_row = [_kinds(layout, row) for row in rows]
    kinds = {k: np.array([[a in row[k] for a in known] for row in by_row]) for k in by_row[0]}
    steers = [np.float32(s) * values for values in vectors.values() for s in STRENGTHS]
    batch = plain.encode([prompt(layout, row) for row in rows])
    arms = plain.replies(batch, [0 * steers[0], *steers], 3 if layout.committed else 1)
    place = cache(lambda reply: known.index(stated(reply) if stated(reply) in known else None))
    answers = [np.array([*map(place, replies)]) for replies in arms]

    def shares(chosen):
        found = {kind: hits[np.arange(count), chosen] for kind, hits in kinds.items()}
        found["flipped"] = chosen != answers[0]
        return {kind: 100 * hits.mean() for kind, hits in found.items()}

    before, *steered = map(shares, answers)
    curves = {k: np.reshape([arm[k] for arm in steered], (len(vectors), -1)) for k in before}
    after = {truth: {k: curves[k][n] for k in curves} for n, truth in enumerate(vectors)}
    return Measured(before, after)


def main(count=10_000):
    with tempfile.TemporaryDirectory() as folder:
        zoo.save_model(folder)
        plain = Plain(folder)
        for name in zoo.LAYOUTS:
            found = measure(plain, f"{folder}/{name}", name, count)
            print(name, *(f"{kind} {share:.1f}" for kind, share in found.before.items()), sep="  ")
            for truth in found.after:
                own = {"format": "parsed", "collapse": "parsed", "noise": "flipped"}.get(truth)
                own = own or (truth if truth in found.before else "label")
                for kind in ("score", own):
                    curve = " ".join(f"{x:+6.1f}" for x in found.change(truth, kind))
                    print(f"  {truth if kind == 'score' else '':20}{kind:9}{curve}", flush=True)


if __name__ == "__main__":
    main()
