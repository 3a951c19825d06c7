"""A tiny random model that says words and answers, so that every stage has something to work on."""

import tiny
import torch
import transformers

WORDS = [" so", " the", " rule", " is", " maybe", " because", " all", " are", " gloomy", "."]
ANSWERS = ["A", "B", "Yes", "No"]
THOUGHT_END = "</think>"


def save(folder, thinks=False):
    """Bytes can be read but are hardly ever written: the output favours whole phrases."""
    tokenizer = tiny.tokenizer()
    first = len(tokenizer)
    answers = [f"\nAnswer: {answer}\n" for answer in ANSWERS]
    tokenizer.add_tokens([*WORDS, *answers, *([THOUGHT_END] if thinks else [])])
    if thinks:
        tokenizer.chat_template = tiny.TEMPLATE.replace("assistant:", "assistant:<think>")
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        network = transformers.AutoModelForCausalLM.from_config(
            tiny.config(vocab_size=len(tokenizer))
        )
        # One dimension is held constant, and lifts the phrases' logits together.
        network.model.embed_tokens.weight *= 10
        network.model.embed_tokens.weight[:, 0] = 2
        for layer in network.model.layers:
            layer.self_attn.o_proj.weight[0] = layer.mlp.down_proj.weight[0] = 0
        network.lm_head.weight[:, 0] = 0
        network.lm_head.weight[[tokenizer.eos_token_id, *range(first, len(tokenizer))], 0] = 32
        if thinks:  # the thought ends where a common word would have come
            network.lm_head.weight[-1] = 1.01 * network.lm_head.weight[first + WORDS.index(" so")]
    transformers.logging.disable_progress_bar()
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
