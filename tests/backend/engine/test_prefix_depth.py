"""A prompt runs no further up than its rows are read."""

import numpy as np
import plain
import tiny

from reasonscope.backend.engine import stack
from reasonscope.backend.engine.taps import Keep
from reasonscope.backend.rows import Row, Sampling


def test_a_prefix_stops_at_the_highest_tap_and_serves_no_deeper_row(monkeypatch):
    engine, ran = tiny.engine(), set()
    blocks = engine._executor.stack
    monkeypatch.setattr(
        blocks, "_block", lambda block, *x: ran.add(block) or stack.call_block(block, *x)
    )
    engine.forget()
    prompt = list(range(5, 95))
    rows = [Row(prompt, [7, 8]), Row(prompt, [9]), Row(prompt[:80], [9])]
    for layer in (1, 2):
        engine.run(rows, [tap := Keep(("resid", layer))])
        assert len(ran) == layer + 1
        for n, row in enumerate(rows):
            expected = plain.forward(engine.network, row, layer)[1][len(row.prompt) :]
            np.testing.assert_allclose(tap.take(n), expected, atol=1e-3)
    [end] = engine.run([row := Row(prompt, (), Sampling(6))])
    plain.assert_same_tokens(
        end.tokens, *plain.generate(engine.network, row, engine.card.stop_tokens)
    )
