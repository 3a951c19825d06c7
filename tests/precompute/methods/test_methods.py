"""Each method against an independent implementation, from the same texts."""

from dataclasses import replace

import numpy as np
import pytest
import steering_vectors
import tiny
import torch
from contrasting import LETTERED, PAIRS, activations, assert_close, extracted, sides, text, unit
from sklearn.linear_model import LogisticRegression

from reasonscope.backend.steering import steering_edits
from reasonscope.errors import UserError
from reasonscope.precompute.methods import Pairs
from reasonscope.precompute.methods.probe import probe
from reasonscope.precompute.sweep.neutral import PASSAGES, PROMPT

TEXTS = [tuple(text(r["prompt"], r[side]) for side in ("positive", "negative")) for r in PAIRS]
LABELS = np.repeat([1, 0], len(PAIRS))


def theirs(texts, **options):
    return steering_vectors.train_steering_vector(
        tiny.engine().network, tiny.tokenizer(), texts, **options
    ).layer_activations


@pytest.mark.parametrize(
    ("method", "aggregator"),
    [
        ("mean_difference", steering_vectors.mean_aggregator),
        ("pca", steering_vectors.pca_aggregator),
    ],
)
def test_every_layer_equals_steering_vectors(method, aggregator):
    ours = extracted(PAIRS, "all", method=method, pool="last")
    assert list(ours.weights) == [0, 1, 2, 3]
    for layer, expected in theirs(TEXTS, aggregator=aggregator()).items():
        assert_close(ours.weights[layer], expected)


def test_caa_is_read_at_the_letter_and_each_letter_counts_the_same():
    texts = [tuple(text(r["prompt"], r[s]) for s in ("positive", "negative")) for r in LETTERED]
    as_published = theirs(texts, layers=[2], read_token_index=-2)[2]
    assert_close(extracted(LETTERED, 2, balance=False).weights[2], as_published)
    evened = theirs(texts + 2 * texts[::4], layers=[2], read_token_index=-2)[2]
    assert_close(extracted(LETTERED, 2).weights[2], evened)


def test_pca_of_prompts_with_a_shared_reply_equals_repeng(monkeypatch):
    monkeypatch.setattr(np, "float_", np.float64, raising=False)  # repeng annotates with it
    import repeng.extract

    starts = ["I", "Well, it", "That is", "Oh", "So we", "You can"]
    happy, sad = "Act happy.", "Act sad."
    entries = [repeng.DatasetEntry(text(happy, start), text(sad, start)) for start in starts]
    expected = repeng.extract.read_representations(
        tiny.engine().network, tiny.tokenizer(), entries, [1, 2], batch_size=1, method="pca_center"
    )
    keys = {"positive_prompt": happy, "negative_prompt": sad, "reply": starts}
    ours = extracted(layer=[1, 2], method="pca", **keys)
    for layer in (1, 2):
        assert_close(ours.weights[layer], expected[layer])


def test_the_probe_is_three_hundred_steps_of_adam_from_zero():
    x, linear = torch.tensor(np.concatenate(sides(PAIRS))), torch.nn.Linear(48, 1)
    for weight in linear.parameters():
        torch.nn.init.zeros_(weight)
    adam = torch.optim.Adam(linear.parameters(), 1e-3)
    for _ in range(300):
        adam.zero_grad()
        torch.nn.BCEWithLogitsLoss()(linear(x)[:, 0], torch.tensor(LABELS).float()).backward()
        adam.step()
    assert_close(extracted(PAIRS, 2, method="probe").weights[2], linear.weight.detach()[0])


def test_where_the_sides_overlap_the_probe_converges_to_scikit_learns():
    x = np.random.default_rng(0).standard_normal((400, 6), np.float32)
    pairs = Pairs(x[:200] + 0.4, x[200:], 0, 1.0)
    fitted = LogisticRegression(C=np.inf, tol=1e-8).fit(pairs.x, pairs.y)
    assert_close(probe(pairs, tiny.engine(), learning_rate=0.02).weights[0], fitted.coef_[0])


@pytest.mark.slow
def test_the_sae_feature_equals_saelens(tmp_path):
    from sae_lens import SAE, StandardSAE, StandardSAEConfig

    torch.manual_seed(0)
    StandardSAE(StandardSAEConfig(d_in=48, d_sae=96)).save_model(tmp_path)
    sae, keys = SAE.load_from_disk(tmp_path), {"method": "sae_feature", "sae": {"folder": tmp_path}}
    x = np.concatenate(sides(PAIRS, lambda x: x[-1]))
    active = sae.encode(torch.tensor(x)).detach().numpy()
    r = [np.corrcoef(each, LABELS)[0, 1] if each.any() else 0 for each in active.T]
    best, rows = np.abs(r).argmax(), sae.W_dec.detach().numpy()
    ours = extracted(PAIRS, 2, pool="last", **keys)
    assert_close(ours.weights[2], np.sign(r[best]) * unit(rows[best]))
    assert ours.details.startswith(f"feature {best} of layer 2")
    assert_close(extracted(PAIRS, 2, feature=7, **keys).weights[2], unit(rows[7]))
    with pytest.raises(UserError, match="the SAE has 96"):
        extracted(PAIRS, 2, feature=96, **keys)


@pytest.mark.parametrize(("layers", "heads"), [([2], 2), ([0, 1, 3], 5)])
def test_iti_equals_a_probe_for_each_head_through_plain_hooks(layers, heads):
    # The sides differ in one word, so that the heads' accuracies differ too.
    rows = [r | {"positive": f"yes {r['prompt']}", "negative": f"no! {r['prompt']}"} for r in PAIRS]
    fold, found = np.tile(np.arange(len(rows)) % 2 == 1, 2), []
    for layer in layers:
        z = np.concatenate(sides(rows, layer=layer, site="z"))
        for head, x in enumerate(np.split(z.astype(float), 4, axis=1)):
            right = 0
            for held in (fold, ~fold):
                probe = LogisticRegression(tol=1e-8, max_iter=1000).fit(x[~held], LABELS[~held])
                right += (probe.predict(x[held]) == LABELS[held]).sum()
            direction = unit(x[LABELS == 1].mean(0) - x[LABELS == 0].mean(0))
            found.append((-right, layer, head, np.std(x @ direction) * direction))
    assert len({each[0] for each in found}) > 2
    expected = {}
    for _, layer, head, shift in sorted(found)[:heads]:
        expected.setdefault(layer, np.zeros((4, 16)))[head] = shift
    ours = extracted(rows, layers, method="iti", heads=heads)
    assert (ours.site, list(ours.weights)) == ("z", sorted(expected))
    factor = np.linalg.norm(ours.at(1)[min(expected)]) / np.linalg.norm(expected[min(expected)])
    for layer, shifts in expected.items():
        assert_close(ours.weights[layer], shifts.ravel())
        assert_close(ours.at(1)[layer], factor * shifts.ravel())


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize(("method", "layers"), [("iti", [2]), ("iti", [1, 2]), ("pca", [0, 1, 2])])
def test_a_strength_moves_the_residual_stream_as_far_whatever_the_method(family, method, layers):
    vector, share = extracted(PAIRS[:6], layers, method=method, family=family), 0
    for layer, weights in vector.weights.items():
        where = {"layer": layer, "family": family}
        edits = steering_edits(replace(vector, weights={layer: weights}), 0.1)
        steered, plain = (activations(PROMPT, PASSAGES[4], edits=e, **where) for e in (edits, ()))
        moved = np.linalg.norm((steered - plain)[1:].mean(0))
        share += moved / np.median(np.linalg.norm(plain, axis=1))
    assert share == pytest.approx(0.1, rel=0.25)
