"""A tokenizer that spells rare characters in bytes, and a text that needs it."""

from dataclasses import replace

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TEXT = "a naïve 日本語 a 🙂🙃 end"


def with_byte_fallback(card):
    """Spelt as Mistral's is: spaces are part of words, and the first is dropped."""
    symbols = ["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab = {symbol: n for n, symbol in enumerate(symbols)}
    inner = Tokenizer(models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    inner.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    return replace(card, tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=inner))
