import random

import pytest
import tiny
from spelling import TEXT, with_byte_fallback

from reasonscope.backend.model import read_card
from reasonscope.backend.model.pieces import Pieces, TextStream


@pytest.fixture(scope="module")
def card():
    return read_card(tiny.folder())


def test_characters_that_span_tokens_arrive_whole(card):
    for each in (card, with_byte_fallback(card)):
        pieces = Pieces(each).split(each.encode(TEXT))
        assert "".join(pieces) == TEXT
        assert pieces[pieces.index("🙂") - 3 :][:8] == ["", "", "", "🙂", "", "", "", "🙃"]


def test_any_tokens_read_as_the_tokenizer_reads_them(card):
    source, pieces = random.Random(0), Pieces(card)
    for _ in range(200):
        tokens = source.choices(range(259), k=20)
        assert "".join(pieces.split(tokens)) == card.decode(tokens)


def test_a_templates_date_is_fixed_and_in_its_own_format():
    card = read_card(tiny.folder())
    card.tokenizer.chat_template = '{{ strftime_now("%d %b %Y") }}'
    assert card.render([{"role": "user", "content": ""}]) == "05 Aug 2025"


def test_no_part_of_a_stop_string_gets_out(card):
    source, pieces = random.Random(0), Pieces(card)
    for _ in range(200):
        text, stop = ("".join(source.choices("aé", k=k)) for k in (12, 4))
        stream = TextStream(pieces, (stop,))
        sent = "".join(stream.add(token) for token in card.encode(text) if not stream.stopped)
        assert (sent + stream.end(), stream.stopped) == (text.split(stop)[0], stop in text)
