"""The peers of steered generation: transformers' `generate` with hooks, and llama.cpp."""

import contextlib
import json
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import gguf
import torch
from harness import release, timed

from reasonscope.backend.model import sharing_weights
from reasonscope.backend.model.anatomy import anatomy_of


@contextlib.contextmanager
def steering(network, rows, width):
    """Plain hooks that add each row's vectors, in a batch whose prompts are padded to `width`."""

    def hook(values, start):
        seen = 0

        def add(module, inputs, x):
            nonlocal seen
            first, seen = max(0, width + start - seen), seen + x.shape[1]
            x[:, first:] += values[:, None]

        return add

    with contextlib.ExitStack() as hooks:
        for edits in zip(*(row.edits for row in rows), strict=True):
            values = torch.stack([edit.value for edit in edits]).to(network.device, network.dtype)
            block = anatomy_of(network).blocks[edits[0].site[1]]
            hooks.enter_context(block.register_forward_hook(hook(values, edits[0].at.start)))
        yield


@torch.no_grad()
def generate(network, rows, **options):
    """Each row's tokens, from one padded batch. A row that has ended stays until the last does."""
    width, how = max(len(row.prompt) for row in rows), rows[0].sampling
    padded = [[-1] * (width - len(row.prompt)) + list(row.prompt) for row in rows]
    ids = torch.tensor(padded, device=network.device)
    options |= {"max_new_tokens": max(row.sampling.max_tokens for row in rows), "do_sample": False}
    if how.temperature:
        options |= {"do_sample": True, "temperature": how.temperature, "top_p": how.top_p}
        options["top_k"] = None
    if how.top_logprobs:
        options["logits_processor"] = [
            lambda _, logits: (logits.log_softmax(-1).topk(how.top_logprobs), logits)[1]
        ]
    with steering(network, rows, width):
        out = network.generate(
            ids.clamp_min(0),
            attention_mask=(ids >= 0).long(),
            eos_token_id=None,
            pad_token_id=0,
            **options,
        )
    return out[:, width:].tolist()


def generate_seconds(network, rows, sizes, **options):
    """By the peer's name, what `generate` would take for the rows at its best batch size.

    Each size is timed on one batch of the rows of middling length, which need little padding. If
    no size fits in memory, there is no entry.
    """
    # For experts, `generate` would copy their weights for each token, which no large batch fits.
    network._optimize_model_for_decode = contextlib.nullcontext
    shallow = sharing_weights(network)
    del anatomy_of(shallow).blocks[2:]  # enough for libraries to plan for every shape
    by_length, found = sorted(rows, key=lambda row: len(row.prompt)), []
    for size in sorted({min(size, len(rows)) for size in sizes}):
        batch = by_length[(len(rows) - size) // 2 :][:size]
        release()
        with contextlib.suppress(torch.OutOfMemoryError):
            generate(shallow, [replace(row, edits=()) for row in batch], **options)
            _, seconds = timed(generate, network, batch, **options)
            found.append((seconds * new_tokens(rows) / new_tokens(batch), size))
    return {f"`generate` at batch {size}": seconds for seconds, size in sorted(found)[:1]}


def new_tokens(rows):
    return sum(row.sampling.max_tokens for row in rows)


@torch.no_grad()
def parity(network, row, result):
    """The mean distance of our log-probabilities from a plain hooked pass over the same tokens."""
    ids = torch.tensor([[*row.prompt, *result.tokens]], device=network.device)
    with steering(network, [row], len(row.prompt)):
        logits = network(ids).logits[0, len(row.prompt) - 1 : -1].float()
    theirs = logits.log_softmax(-1)[range(len(logits)), result.tokens].cpu()
    return float((theirs - torch.tensor(result.logprobs)).abs().mean())


class LlamaCpp:
    """llama.cpp's own benchmark, on the weights of a Llama model in 8 bits. It is only timed."""

    def __init__(self, programs, network):
        self._program, self._scratch = (
            programs / "llama-batched-bench",
            tempfile.TemporaryDirectory(),
        )
        self._file = Path(self._scratch.name, "model.gguf")
        config = network.config
        writer = gguf.GGUFWriter(self._file, "llama")
        writer.add_tokenizer_model("none")
        writer.add_vocab_size(config.vocab_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
        for name, weight in network.named_parameters():
            kind = gguf.GGMLQuantizationType["Q8_0" if weight.ndim == 2 else "F32"]
            values = gguf.quantize(weight.float().cpu().numpy(), kind)
            writer.add_tensor(names.get_name(name, [".weight"]), values, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def seconds(self, n_prompts, n_arms, prompt_tokens, new_tokens):
        """Its time for the arms, and for as many rows without steering.

        A control vector steers a whole batch, so the arms must take turns after the prompts.
        """
        arm = self._times(n_prompts, prompt_tokens, new_tokens)
        together = self._times(n_prompts * n_arms, prompt_tokens, new_tokens, "-pps", "-kvu")
        return arm["t_pp"] + n_arms * arm["t_tg"], arm["t_pp"] + together["t_tg"]

    def _times(self, n_rows, prompt_tokens, new_tokens, *flags):
        sizes = {"-npl": n_rows, "-npp": prompt_tokens, "-ntg": new_tokens - 1}
        sizes |= {"-c": n_rows * (prompt_tokens + new_tokens + 256), "-t": torch.get_num_threads()}
        command = [self._program, "-m", self._file, "--output-format", "jsonl", *flags]
        command += [str(part) for pair in sizes.items() for part in pair]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        [line] = [line for line in done.stdout.splitlines() if line.startswith("{")]
        return json.loads(line)
