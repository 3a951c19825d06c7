import json
import logging
import os
import random
import warnings
from dataclasses import replace

import plain
import pytest
import tiny
import torch
from safetensors.torch import save_file

from reasonscope.backend.engine import Engine, load_engine
from reasonscope.backend.rows import EVERYWHERE, Edit, Row, Sampling
from reasonscope.backend.sae import load_sae
from reasonscope.backend.sae import sources as sae_sources
from reasonscope.backend.sae import training as sae_training
from reasonscope.backend.sae.tap import FeatureTap
from reasonscope.errors import UserError
from reasonscope.study.sae import SaeSettings

LAYER, D_MODEL, WIDTH = 2, 48, 96


@pytest.fixture(scope="module")
def engine():
    return tiny.engine()


def random_rows(count, seed, reply=12):
    draw = torch.Generator().manual_seed(seed)
    texts = torch.randint(3, 20, (count, 6 + reply), generator=draw).tolist()
    return [Row(text[:6], text[6:]) for text in texts]


def save_sae(folder, d_in=D_MODEL, normalise="none", **metadata):
    from sae_lens import JumpReLUSAE, JumpReLUSAEConfig
    from sae_lens.saes.sae import SAEMetadata

    metadata = SAEMetadata(**{"hook_name": f"blocks.{LAYER}.hook_resid_post"} | metadata)
    sae = JumpReLUSAE(
        JumpReLUSAEConfig(
            d_in=d_in, d_sae=WIDTH, normalize_activations=normalise, metadata=metadata
        )
    )
    draw = torch.Generator().manual_seed(0)
    for weight in sae.parameters():
        weight.data = 0.1 * torch.randn(weight.shape, generator=draw)
    sae.threshold.data.fill_(0.5)
    sae.save_model(folder)
    return SaeSettings(folder=folder)


def obtain(engine, settings, layer=LAYER, rows=()):
    return sae_sources.obtain(engine, settings, layer, rows)


def residuals(engine, row):
    return plain.forward(engine.network, row, LAYER)[1][len(row.prompt) :]


@pytest.mark.parametrize("normalise", ["none", "layer_norm"])
def test_statistics_equal_saelens_on_plainly_hooked_activations(engine, tmp_path, normalise):
    sae = obtain(engine, save_sae(tmp_path, normalise=normalise))
    steer = (Edit(("resid", 1), torch.linspace(-3, 3, D_MODEL)),)
    rows = [replace(row, edits=steer * (i % 2)) for i, row in enumerate(random_rows(6, 0))]
    totals = None
    for batch in (rows[:2], rows[2:]):
        tap = FeatureTap(sae, [i % 2 for i in range(len(batch))], 2)
        engine.run(batch, [tap])
        totals = totals + tap.totals() if totals else tap.totals()

    for group in (0, 1):
        x = torch.cat([residuals(engine, row) for row in rows[group::2]])
        z, ours = sae.module.encode(x), totals.of(group)
        unexplained = (sae.module(x) - x).square().sum() / (x - x.mean(0)).square().sum()
        assert 1 < ours.active_per_token < WIDTH / 2
        assert ours.active_per_token == pytest.approx((z != 0).sum(1).double().mean())
        assert ours.explained_variance == pytest.approx(1 - unexplained.item(), abs=1e-4)
        torch.testing.assert_close(ours.mean.float(), z.mean(0), atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(
            ours.mean_square.float(), z.square().mean(0), atol=1e-3, rtol=1e-4
        )

    z = torch.stack([sae.module.encode(residuals(engine, row)) for row in rows[2:]])
    peak, place = tap.peaks()
    torch.testing.assert_close(peak, z.amax((0, 1)), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(z[*place.T, range(WIDTH)], peak, atol=1e-4, rtol=1e-4)


def test_in_bfloat16_sums_do_not_lose_their_precision(engine, tmp_path):
    found = sae_sources.find(save_sae(tmp_path), engine.card, LAYER)
    x = residuals(engine, random_rows(1, 6, reply=60)[0])
    totals = []
    for dtype in (torch.float32, torch.bfloat16):
        tap = FeatureTap(load_sae(*found, engine.device, dtype), [0], 1)
        tap.open([Row([0])])
        for start in range(0, 60_000, 60):
            tap.update(x.to(dtype), torch.zeros(60, dtype=torch.long), start + torch.arange(60))
        totals.append(tap.totals())
    exact, rounded = totals
    assert rounded.tokens == 60_000 and tap.sae.module.dtype == torch.bfloat16
    assert (rounded.mean - exact.mean).norm() < 0.02 * exact.mean.norm()
    assert rounded.explained_variance == pytest.approx(exact.explained_variance.item(), abs=0.01)


def test_a_row_restarted_for_lack_of_memory_counts_once(engine, tmp_path):
    sae = obtain(engine, save_sae(tmp_path))
    rows = [Row(row.prompt, sampling=Sampling(8, stop=frozenset())) for row in random_rows(3, 1)]
    unbroken = FeatureTap(sae, [0] * 3, 1)
    engine.run(rows, [unbroken])

    encode, calls = sae.encode_with_error, iter(range(99))

    def failing_once(x):
        if next(calls) == 4:
            raise torch.OutOfMemoryError
        return encode(x)

    sae.encode_with_error = failing_once
    broken = FeatureTap(sae, [0] * 3, 1)
    type(engine)(engine.card, engine.network, memory_gb=0.1).run(rows, [broken])
    assert broken.totals().tokens == 3 * 7 and next(calls) > 7
    torch.testing.assert_close(broken.totals().z, unbroken.totals().z, atol=1e-3, rtol=1e-4)


def test_the_first_position_is_left_out_and_memory_is_fixed(engine, tmp_path):
    sae, sizes = obtain(engine, save_sae(tmp_path)), []
    for count in (2, 40):
        tap = FeatureTap(sae, [0] * count, 1)
        engine.run([replace(row, read=EVERYWHERE) for row in random_rows(count, 2)], [tap])
        assert tap.totals().tokens == count * (6 + 12 - 1)
        sizes.append([part.shape for part in (*vars(tap.totals()).values(), *tap.peaks())])
    assert sizes[0] == sizes[1]


def serve_from(folder, monkeypatch):
    monkeypatch.setattr(
        "sae_lens.loading.pretrained_sae_loaders.hf_hub_download",
        lambda repo_id, filename, **_: folder / filename.split("/")[-1],
    )


def test_llama_scope_is_given_raw_residuals_and_scales_them_itself(tmp_path, monkeypatch):
    """Random weights in that release's format, against the release's own formula."""
    scale, draw = 7.262411347517731, torch.Generator().manual_seed(0)  # as listed for layer 13
    shapes = {"encoder.weight": (WIDTH, D_MODEL), "decoder.weight": (D_MODEL, WIDTH)}
    shapes |= {"encoder.bias": (WIDTH,), "decoder.bias": (D_MODEL,)}
    w = {name: 0.2 * torch.randn(shape, generator=draw) for name, shape in shapes.items()}
    save_file(w, tmp_path / "final.safetensors")
    settings = {"d_model": D_MODEL, "d_sae": WIDTH, "hook_point_in": "blocks.13.hook_resid_post"}
    settings |= {"dataset_average_activation_norm": {"in": D_MODEL**0.5 / scale}}
    (tmp_path / "hyperparams.json").write_text(json.dumps(settings | {"jump_relu_threshold": 0.2}))
    serve_from(tmp_path, monkeypatch)
    card = replace(tiny.engine().card, name="meta-llama/Llama-3.1-8B-Instruct")
    info, weights = sae_sources.find(SaeSettings(), card, 13)
    assert (info.neuronpedia, weights) == ("llama3.1-8b/13-llamascope-res-32k", None)
    assert info.trained_on == "meta-llama/Llama-3.1-8B"

    x = torch.randn(50, D_MODEL, generator=draw) / scale
    pre = scale * x @ w["encoder.weight"].T + w["encoder.bias"]
    z = pre * (pre * w["decoder.weight"].norm(dim=0) > 0.2 * scale)
    rebuilt = (z @ w["decoder.weight"].T + w["decoder.bias"]) / scale
    ours, error = sae_sources.on_engine(tiny.engine(), info, None).encode_with_error(x)
    assert z.any()
    torch.testing.assert_close(ours, z, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(error, (rebuilt - x).square().sum(1), atol=1e-3, rtol=1e-3)


def test_gpt_oss_saes_subtract_their_bias_and_share_one_threshold(tmp_path, monkeypatch):
    """Random weights in that release's format, against BatchTopK's formula."""
    draw = torch.Generator().manual_seed(0)
    shapes = {"encoder.weight": (WIDTH, D_MODEL), "decoder.weight": (D_MODEL, WIDTH)}
    shapes |= {"encoder.bias": (WIDTH,), "b_dec": (D_MODEL,)}
    w = {name: 0.2 * torch.randn(shape, generator=draw) for name, shape in shapes.items()}
    torch.save(w | {"threshold": torch.tensor(0.8)}, tmp_path / "ae.pt")
    trainer = {"layer": 15, "dict_class": "BatchTopKSAE", "lm_name": "openai/gpt-oss-20b"}
    trainer |= {"activation_dim": D_MODEL, "dict_size": WIDTH}
    settings = {"trainer": trainer, "buffer": {"ctx_len": 8}}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    serve_from(tmp_path, monkeypatch)
    card = replace(tiny.engine().card, name="openai/gpt-oss-20b")
    info, _ = sae_sources.find(SaeSettings(), card, 15)
    assert info.neuronpedia == "gpt-oss-20b/15-resid-post-aa"

    x = torch.randn(50, D_MODEL, generator=draw)
    pre = (x - w["b_dec"]) @ w["encoder.weight"].T + w["encoder.bias"]
    ours = sae_sources.on_engine(tiny.engine(), info, None).encode(x)
    torch.testing.assert_close(ours, pre * (pre > 0.8))


@pytest.mark.parametrize(
    ("model", "layer", "sae_id"),
    [
        ("google/gemma-2-9b-it", 14, "layer_14/width_16k/canonical"),
        ("google/gemma-2-2b-it", 12, "layer_12/width_16k/canonical"),
        ("google/gemma-3-270m-it", 9, "layer_9_width_16k_l0_medium"),
        ("google/gemma-3-1b-it", 13, "layer_13_width_16k_l0_medium"),
        ("Qwen/Qwen2.5-7B-Instruct", 11, "resid_post_layer_11_trainer_1"),
        ("openai/gpt-oss-20b", 15, "resid_post_layer_15_trainer_0"),
        ("openai/gpt-oss-20b", 13, None),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 13, None),
    ],
)
def test_a_published_sae_is_chosen_where_one_exists(model, layer, sae_id):
    assert (sae_sources.published(SaeSettings(), model, layer) or (None, None))[1] == sae_id
    assert sae_sources.published(SaeSettings(train=True), model, layer) is None


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_block_input_is_the_output_before_it_and_centring_is_honoured(engine, tmp_path):
    centred = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}
    save_sae(tmp_path / "at-2", hook_name="blocks.3.hook_resid_pre", **centred)
    sae = obtain(engine, SaeSettings(folder=tmp_path / "at-{layer}"))
    x = residuals(engine, random_rows(1, 3)[0])
    torch.testing.assert_close(sae.encode(x + 5), sae.module.encode(x - x.mean(1, keepdim=True)))


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"d_in": 32}, "reads 32 dimensions"),
        ({"hook_name": "blocks.2.hook_resid_pre"}, "output of block 2 is needed"),
        ({"hook_name": "blocks.2.hook_mlp_out"}, "output of block 2 is needed"),
        ({"normalise": "expected_average_only_in"}, "does not record the scale"),
    ],
)
def test_an_sae_that_cannot_fit_is_refused(engine, tmp_path, saved, message):
    with pytest.raises(UserError, match=message):
        obtain(engine, save_sae(tmp_path, **saved))


def test_a_missing_or_damaged_sae_is_named(engine, tmp_path):
    with pytest.raises(UserError, match=r"Cannot read the SAE .*nowhere"):
        obtain(engine, SaeSettings(folder=tmp_path / "nowhere"))
    with pytest.raises(UserError, match=r"l99r_8x.* not found"):
        obtain(engine, SaeSettings(release="llama_scope_lxr_8x", id="l99r_8x"))
    with pytest.raises(UserError, match="no release llama_scope_8x"):
        obtain(engine, SaeSettings(release="llama_scope_8x", id="l2r_8x"))
    settings = save_sae(tmp_path)
    (tmp_path / "sae_weights.safetensors").write_bytes(b"cut short")
    with pytest.raises(UserError, match="Cannot read the SAE"):
        obtain(engine, settings)


def test_training_that_runs_out_of_memory_names_the_fix(engine, tmp_path, monkeypatch):
    def starve(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setenv("REASONSCOPE_CACHE", str(tmp_path))
    monkeypatch.setattr(torch.optim.Adam, "step", starve)
    with pytest.raises(UserError, match=r"lower sae\.expansion, or set max_rows"):
        obtain(engine, SaeSettings(), rows=random_rows(2, 4))


def test_training_borrows_room_for_all_that_it_holds_and_returns_it(engine, tmp_path, monkeypatch):
    def cache_bytes():
        return 4 * engine.card.cache_width * engine._executor.cache.n_cells

    def step(adam):
        plain_step(adam)
        held = [t for w, state in adam.state.items() for t in (w, w.grad, *state.values())]
        spare.append(before - cache_bytes() - sum(t.nbytes for t in held))

    before, plain_step, spare = cache_bytes(), torch.optim.Adam.step, []
    monkeypatch.setenv("REASONSCOPE_CACHE", str(tmp_path))
    monkeypatch.setattr(torch.optim.Adam, "step", step)
    monkeypatch.setattr(engine._executor, "working_bytes", 0)
    monkeypatch.setattr(sae_training, "MOST_BATCH", 1)  # so that only the weights ask for room
    obtain(engine, SaeSettings(epochs=1), rows=random_rows(1, 4))
    assert min(spare) > 0 and cache_bytes() == before


def test_training_leaves_the_cache_room_for_its_longest_row(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("REASONSCOPE_CACHE", str(tmp_path))
    small = load_engine(engine.card, "cpu", max_rows=1)
    small._executor.reallocate(128)
    small._executor.working_bytes = 0
    rows = [*random_rows(1, 4), *random_rows(1, 5, reply=100)]
    assert sae_training.train_saes(small, SaeSettings(epochs=1), [LAYER], rows)[LAYER][1].is_file()
    assert small._executor.cache.n_cells == 128


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])  # which trains under autocast
def test_a_trained_sae_fits_new_text_and_is_trained_once(dtype, tmp_path, monkeypatch):
    engine = load_engine(tiny.engine().card, "cpu", dtype, memory_gb=0.1)
    monkeypatch.setenv("REASONSCOPE_CACHE", str(tmp_path))
    monkeypatch.setattr(sae_training, "BUFFER", 1000 * D_MODEL)  # three buffers
    settings, rows = SaeSettings(expansion=4, active=12), random_rows(100, 4, reply=24)
    sae = obtain(engine, settings, rows=rows)
    tap = FeatureTap(sae, [0] * 20, 1)
    engine.run(random_rows(20, 5, reply=24), [tap])
    assert tap.totals().explained_variance > 0.6 and tap.totals().active_per_token <= 12

    before = engine.tokens_run
    assert obtain(engine, settings, rows=rows).info == sae.info and engine.tokens_run == before
    assert obtain(engine, settings, rows=rows[:10]).info.name != sae.info.name


def test_training_alters_no_setting_and_prints_nothing(engine, tmp_path, monkeypatch, capsys):
    def settings():
        seeds = torch.get_rng_state().tolist(), random.getstate()
        logs = logging.root.level, [*logging.root.handlers], [*warnings.filters]
        return seeds, logs, dict(os.environ), torch.is_grad_enabled()

    monkeypatch.setenv("REASONSCOPE_CACHE", str(tmp_path))
    obtain(engine, SaeSettings(epochs=1), rows=random_rows(2, 0))  # Libraries load on first use.
    with torch.no_grad():
        before = settings()
        sae = obtain(engine, SaeSettings(epochs=1), rows=random_rows(2, 1))
        assert settings() == before
    assert sae.info.origin == "trained" and not capsys.readouterr().out


def test_a_model_from_memory_is_known_by_its_revision_and_not_its_name(
    engine, tmp_path, monkeypatch
):
    def trained(revision):
        card = replace(engine.card, name="mine", revision=revision)
        own, rows = Engine(card, engine.network, memory_gb=0.1), random_rows(2, 0)
        return sae_training.train_saes(own, SaeSettings(epochs=1), [LAYER], rows)[LAYER][1]

    monkeypatch.setenv("REASONSCOPE_CACHE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    first = trained("a")
    (tmp_path / "mine").mkdir()  # A folder of the same name has nothing to do with the model.
    assert trained("a") == first != trained("b")
