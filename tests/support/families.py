"""A tiny seeded random model of every decoder family in the installed transformers.

Each is the family's default config with its sizes cut down by name. Windows are shorter than the
tests' prompts, heads share keys and values, and weights are large enough that a mistake shows.
"""

import atexit
import dataclasses
import functools
import shutil
import tempfile
from pathlib import Path

import tiny
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

N_LAYERS, WINDOW = 4, 12

# Each value is given to whichever of these settings a family has.
_SIZES = {
    "vocab_size unpadded_vocab_size vocab_size_per_layer_input": 259,
    "hidden_size d_model n_embd embedding_size embedding_dim word_embed_proj_dim lru_width": 64,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers": N_LAYERS,
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads": 4,
    "num_key_value_heads num_kv_heads swa_num_key_value_heads": 2,
    "head_dim swa_head_dim kv_channels v_head_dim kv_lora_rank q_lora_rank": 16,
    "qk_nope_head_dim qk_rope_head_dim rotary_dim hidden_size_per_layer_input": 8,
    "intermediate_size ffn_dim n_inner dff decoder_ffn_dim ffn_hidden_size": 96,
    "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size": 96,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": 32,
    "expert_ffn_hidden_size": 32,
    "moe_shared_expert_intermediate_size shared_experts_intermediate_size": 32,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "num_experts_per_tok moe_k moe_topk top_k_experts": 2,
    "n_group topk_group first_k_dense_replace n_groups mamba_n_groups": 1,
    "num_kv_shared_layers num_nextn_predict_layers": 0,
    "sliding_window sliding_window_size window_size attention_window_size": WINDOW,
    "attention_chunk_size": WINDOW,
    "use_sliding_window is_decoder": True,
    "max_window_layers": 2,
    "max_position_embeddings n_positions max_seq_len context_length": 512,
    "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_head mamba_head_dim": 16,
    "linear_num_key_heads linear_num_value_heads linear_num_heads": 4,
    "mamba_n_heads mamba_num_heads": 8,
    "mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size": 16,
    "index_head_dim index_topk": 16,
    "index_n_heads": 32,  # with few, ranks tie, and transformers breaks ties by the row's length
    "swa_num_attention_heads": 4,
    "attn_logit_softcapping": 2.0,
    "final_logit_softcapping": 6.0,
    "initializer_range init_std": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SIZES = {name: value for names, value in _SIZES.items() for name in names.split()}

# Settings that the names above do not reach, or that must fit each other.
_HYBRID = ["linear_attention", "full_attention"] * 2
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
OVERRIDES = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [3, 3, 2]}}
    },
    "cpmant": {"dim_head": 16, "dim_ff": 96},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
        "swa_head_dim": 16,
        "swa_qk_nope_head_dim": 8,
        "head_dim": 16,
    },
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": {"intermediate_size": 96},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granite": {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"zero_expert_num": 2, "num_layers": 2},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 16,
        "indexer_compress_ratio": 2,
    },
    "reformer": {
        "attn_layers": ["local"] * N_LAYERS,
        "axial_pos_embds": False,
        "attention_head_size": 16,
    },
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "zaya": {"num_experts_per_tok": 1},
}

_LEFT_OUT = {
    "an encoder, which can be given a causal mask but is not trained to generate": (
        "bert bert-generation big_bird camembert data2vec-text electra ernie megatron-bert rembert "
        "roberta roberta-prelayernorm roc_bert roformer xlm xlm-roberta xlm-roberta-xl xlnet xmod"
    ),
    "the decoder half of a model that needs its encoder": (
        "bart bigbird_pegasus blenderbot blenderbot-small marian mbart mvp pegasus plbart "
        "prophetnet trocr whisper"
    ),
    "a model of sound or images": (
        "emu3 fuyu git got_ocr2 mllama moshi moss_transcribe_diarize musicgen musicgen_melody "
        "phi4_multimodal"
    ),
    "a drafter, which runs only beside another model": "gemma4_assistant gemma4_unified_assistant",
    "a model of bytes in patches, which is not one stack of blocks": "blt",
    "another name for gpt2": "gpt-sw3",
}
LEFT_OUT = {name: reason for reason, names in _LEFT_OUT.items() for name in names.split()}


def _text_type(model_type):
    """The type of the text model inside a model that also reads images, if it has a name."""
    text = transformers.CONFIG_MAPPING[model_type].sub_configs.get("text_config")
    return getattr(text, "model_type", None)


for _name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
    if _name not in LEFT_OUT and _text_type(_name) in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        LEFT_OUT[_name] = f"a wrapper around {_text_type(_name)}"
FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - LEFT_OUT.keys())


def config(model_type, **changes):
    kind = transformers.CONFIG_MAPPING[model_type]
    default, fields = kind(), {field.name for field in dataclasses.fields(kind)}
    settings = {name: value for name, value in SIZES.items() if name in fields}
    if "kv_lora_rank" in fields:  # latent attention expands to a key and a value for every head
        settings |= {"num_key_value_heads": 4, "head_dim": 8}
    for name in fields:  # lists with an entry for each layer keep one layer of each kind
        value = vars(default).get(name)
        if isinstance(value, list) and len(value) == getattr(default, "num_hidden_layers", None):
            settings[name] = (list(dict.fromkeys(value)) * N_LAYERS)[:N_LAYERS]
    settings = {name: value for name, value in settings.items() if name in fields}
    return kind(**settings | OVERRIDES.get(model_type, {}) | changes)


def network(model_type, **changes):
    """A new model in float32, ready to run. `changes` are settings of its config."""
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config(model_type, **changes))
        for weight in model.parameters():
            # Norms, biases and some routers start at constants, which would hide a mistake.
            if weight.ndim == 1 or weight.min() == weight.max():
                weight += 0.2 * torch.randn_like(weight)
    return model.eval()


@functools.cache
def folder(model_type):
    """That model and a tokenizer of bytes, saved in a folder that lasts as long as the process."""
    path = Path(tempfile.mkdtemp(prefix=f"tiny-{model_type}-"))
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    transformers.logging.disable_progress_bar()
    network(model_type).save_pretrained(path)
    tiny.tokenizer().save_pretrained(path)
    return path
