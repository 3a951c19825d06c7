import random

import tiny
from spelling import TEXT, with_byte_fallback

from reasonscope.backend.model import read_card
from reasonscope.precompute.sweep.tokens import prompt_tokens, tokens_before


def test_tokens_before_a_character_are_the_longest_start_that_decodes_short_of_it():
    card, source = read_card(tiny.folder()), random.Random(0)
    for tokens in [[], card.encode(TEXT), *(source.choices(range(259), k=12) for _ in range(50))]:
        lengths = [len(card.decode(tokens[:n])) for n in range(1, len(tokens) + 1)]
        for character in range(len(card.decode(tokens)) + 1):
            count = sum(length <= character for length in lengths)
            assert tokens_before(card, tokens, character) == tokens[:count]
    other = with_byte_fallback(card)
    for character in (TEXT.index(letter) for letter in "nï本🙃d"):
        assert other.decode(tokens_before(other, other.encode(TEXT), character)) == TEXT[:character]


def test_a_remembered_prompt_follows_its_messages_and_arguments():
    card = read_card(tiny.folder())
    card.tokenizer.chat_template = "{{ messages[0].content }}{{ mark }}"
    for text, mark in ("a!", "a?", "b!", "a!"):
        tokens = prompt_tokens(card, [{"role": "user", "content": text}], {"mark": mark})
        assert card.decode(tokens) == text + mark
        tokens.clear()
