"""Training a TopK SAE with SAELens on a model's own activations, and caching it."""

import gc
import hashlib
import json
import random
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor

from reasonscope.backend.engine import Engine
from reasonscope.backend.engine.taps import Keep
from reasonscope.backend.rows import Row
from reasonscope.backend.sae import WEIGHTS, SaeInfo, describe_folder, needing_memory
from reasonscope.disk.cache import cache_folder
from reasonscope.disk.fingerprint import fingerprint, name_of
from reasonscope.disk.weights import identify
from reasonscope.errors import UserError
from reasonscope.study.sae import SaeSettings

BUFFER = 2**28  # numbers held for a layer at once: 1 GB
MOST_BATCH = 2048  # tokens


def train_saes(
    engine: Engine, settings: SaeSettings, layers: Sequence[int], rows: Sequence[Row]
) -> dict[int, tuple[SaeInfo, Path]]:
    """Each layer's SAE and its weights file, trained on what the forced `rows` read, or cached."""
    key = _key(engine, settings, rows)
    root = cache_folder("saes")
    folders = {layer: root / f"{key}-{layer}" for layer in layers}
    with FileLock(root / f"{key}.lock"):
        missing = [layer for layer, folder in folders.items() if not folder.exists()]
        if missing:
            needed = _bytes_needed(engine.card.d_model, settings, len(missing))
            longest = max((len(row.prompt) + len(row.reply) for row in rows), default=0)
            with (
                needing_memory("Training an SAE", "lower sae.expansion"),
                engine.lending(needed, longest),
            ):
                _save(_train(engine, settings, missing, rows), folders)
                gc.collect()  # This frees the optimisers before the KV cache grows back.
    return {
        layer: (describe_folder(folder, engine.card, layer, "trained"), folder / WEIGHTS)
        for layer, folder in folders.items()
    }


def _bytes_needed(d_model: int, settings: SaeSettings, count: int) -> int:
    """Each SAE has weights, gradients and Adam's two moments. One at a time takes a step."""
    width = settings.expansion * d_model
    weights, activations = 2 * d_model * width, MOST_BATCH * width
    return 4 * ((4 * count + 1) * weights + 8 * activations)


def _save(trained: dict[int, Any], folders: dict[int, Path]) -> None:
    for layer, sae in trained.items():
        with tempfile.TemporaryDirectory(dir=folders[layer].parent) as scratch:
            sae.save_inference_model(Path(scratch) / "sae")
            (Path(scratch) / "sae").rename(folders[layer])


def _key(engine: Engine, settings: SaeSettings, rows: Sequence[Row]) -> str:
    """A hash of all that a trained SAE depends on, apart from its layer."""
    # A name does not identify weights, since a folder may be overwritten by a fine-tune. The
    # revision does: it is the hub's commit, or a hash for a model that was passed in from memory.
    saved = [revision or identify(Path(name)) for name, revision in engine.card.checkpoints]
    # Random weights differ from the saved ones, so some of those that are loaded count too.
    held = (p for p in engine.network.parameters() if not p.is_meta)
    loaded = [p.detach().flatten()[-16:].float().tolist() for p in held]
    weights = saved, loaded, str(engine.network.dtype)
    sizes = settings.model_dump(include={"expansion", "active", "epochs"})
    texts = [(list(row.prompt), list(row.reply), vars(row.read)) for row in rows]
    code = fingerprint(frozenset({name_of(train_saes)}))
    inputs = json.dumps([code, engine.card.name, weights, sizes, texts])
    return hashlib.sha256(inputs.encode()).hexdigest()[:32]


def _train(
    engine: Engine, settings: SaeSettings, layers: list[int], rows: Sequence[Row]
) -> dict[int, Any]:
    """One pass over the rows serves all layers. Each buffer gets its share of the steps."""
    rows = [row for row in rows if _tokens_read(row)]
    tokens = sum(map(_tokens_read, rows))
    if tokens < 2:
        raise UserError("The replies are too short to train an SAE on: use more train items.")
    batch = min(max(tokens // 16, 128), MOST_BATCH)
    steps = -(-settings.epochs * tokens // batch)
    trainers = {layer: _Trainer(engine, settings, layer, steps, batch) for layer in layers}
    n_buffers = min(len(rows), -(-tokens * engine.card.d_model // BUFFER))
    shuffled = random.Random(0).sample(list(rows), len(rows))  # Every buffer then mixes the tasks.
    for index in range(n_buffers):
        buffer = shuffled[index::n_buffers]
        taps = {layer: Keep(("resid", layer), Tensor.cpu) for layer in layers}
        engine.run(buffer, list(taps.values()))
        for layer, tap in taps.items():
            x = torch.cat([tap.take(row) for row in range(len(buffer))])
            trainers[layer].train(x, until=steps * (index + 1) // n_buffers)
    return {layer: trainer.finish() for layer, trainer in trainers.items()}


def _tokens_read(row: Row) -> int:
    stop = len(row.reply) if row.read.stop is None else min(row.read.stop, len(row.reply))
    return max(0, stop - max(row.read.start, -len(row.prompt)))


class _Trainer:
    """Trains one layer's SAE, on one buffer of activations after another."""

    def __init__(
        self, engine: Engine, settings: SaeSettings, layer: int, steps: int, batch: int
    ) -> None:
        from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
        from sae_lens.config import SAETrainerConfig
        from sae_lens.saes.sae import SAEMetadata
        from sae_lens.training.sae_trainer import SAETrainer

        card, device = engine.card, str(engine.device)
        width = settings.expansion * card.d_model
        # On "meta" it draws nothing from torch's global generator. `_start` sets its weights.
        self.sae = TopKTrainingSAE(
            TopKTrainingSAEConfig(
                d_in=card.d_model,
                d_sae=width,
                k=min(settings.active, width),
                device="meta",
                metadata=SAEMetadata(
                    model_name=card.name, hook_name=f"blocks.{layer}.hook_resid_post"
                ),
            )
        )
        self.sae.to_empty(device=device).to(device)
        rate = 2e-4 * (2**14 / width) ** 0.5  # Wider SAEs need smaller steps.
        config = SAETrainerConfig(
            total_training_samples=steps * batch,
            train_batch_size_samples=batch,
            lr=rate,
            lr_end=rate,
            lr_decay_steps=steps // 5,
            device=device,
            autocast=engine.network.dtype == torch.bfloat16,
            dead_feature_window=200,
        )
        self.trainer = SAETrainer(config, self.sae, iter(()))  # `train` supplies the batches.
        self.batch, self.scale = batch, 0.0
        self.generator = torch.Generator().manual_seed(layer)

    @torch.enable_grad()
    def train(self, x: Tensor, until: int) -> None:
        """Steps on batches drawn from x, [token, d_model], up to step number `until`."""
        if not self.scale:
            self._start(x)
        while self.trainer.n_training_steps < until:
            self.trainer.step(self._draw(x, self.batch) * self.scale)
            self.trainer.n_training_steps += 1

    def _draw(self, x: Tensor, count: int) -> Tensor:
        return x[torch.randint(len(x), (count,), generator=self.generator)]

    @torch.no_grad()
    def _start(self, x: Tensor) -> None:
        """Inputs get unit variance. Features start near real activations, which saves steps."""
        self.scale = float(x.var(0).mean().clamp(min=1e-12).rsqrt())
        seen = (self._draw(x, self.sae.cfg.d_sae) - x.mean(0)) * self.scale
        noise = torch.randn(seen.shape, generator=self.generator)
        directions = 0.3 * torch.nn.functional.normalize(seen + noise, dim=-1)
        self.sae.b_enc.zero_()
        self.sae.b_dec.copy_(x.mean(0) * self.scale)
        self.sae.W_dec.copy_(directions)
        self.sae.W_enc.copy_(directions.T)

    def finish(self) -> Any:
        """The trained SAE, changed to take unscaled residuals."""
        self.sae.fold_activation_norm_scaling_factor(self.scale)
        # Otherwise every call of the saved SAE would work out the decoder's norms again.
        self.sae.fold_W_dec_norm()
        self.sae.cfg.rescale_acts_by_decoder_norm = False
        return self.sae
