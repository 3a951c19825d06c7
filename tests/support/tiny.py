"""Tiny random models of each family, built to meet every special case in attention.

They have grouped heads, a head size that is not hidden size over heads, a sliding window shorter
than most prompts, and scores large enough to reach the soft cap.
"""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from reasonscope.backend.engine import Engine
from reasonscope.backend.model import load_network, read_card

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # the smallest model with real weights
ALTERNATING = ["sliding_attention", "full_attention"] * 2
WINDOW = {"sliding_window": 24, "layer_types": ALTERNATING}
FAMILIES = {
    "llama": ("llama", {}),
    "mistral": ("mistral", {"sliding_window": 24}),
    "qwen2": ("qwen2", {**WINDOW, "use_sliding_window": True}),
    "qwen3": ("qwen3", {}),
    "gemma2": (
        "gemma2",
        {
            **WINDOW,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 6.0,
            "query_pre_attn_scalar": 12,
        },
    ),
    "gemma3": ("gemma3_text", {**WINDOW, "query_pre_attn_scalar": 12}),
    "gpt_oss": ("gpt_oss", {**WINDOW, "num_local_experts": 4, "num_experts_per_tok": 2}),
}
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def tokenizer():
    """One token for each byte, after <pad>, <s> and </s>."""
    symbols = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    inner = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=TEMPLATE,
    )


def config(family="llama", **changes):
    model_type, special = FAMILIES[family]
    shape = {
        "vocab_size": 259,
        "hidden_size": 48,
        "intermediate_size": 64,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 131072 if family == "gpt_oss" else 4096,
        "initializer_range": 0.2,
        "tie_word_embeddings": False,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    return transformers.AutoConfig.for_model(model_type, **{**shape, **special, **changes})


@functools.cache
def folder(family="llama"):
    path = Path(tempfile.mkdtemp(prefix=f"tiny-{family}-"))
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        network = transformers.AutoModelForCausalLM.from_config(config(family))
        for weight in network.parameters():
            if weight.ndim == 1:  # norms and biases start at values that would hide a mistake
                weight += 0.2 * torch.randn_like(weight)
    transformers.logging.disable_progress_bar()
    network.save_pretrained(path)
    tokenizer().save_pretrained(path)
    return path


@functools.cache
def engine(family="llama", device="cpu"):
    card = read_card(folder(family))
    network = load_network(card, device, "float32")
    network.set_attn_implementation("eager")  # the reference that tests compare with
    return Engine(card, network, memory_gb=0.5)
