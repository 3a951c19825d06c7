"""Effects of planted scores, some of which are missing."""

import pytest

from reasonscope import schema, store
from reasonscope.precompute.runtime.folder import to_arrow
from reasonscope.precompute.sweep.effects import effect_tables

SCORES = {
    "unsteered": [0.2, None, 0.4, 0.6],
    "tone": [0.5, 1.0, None, 0.5],
    "unscored": [None] * 4,
}


def test_a_missing_score_is_left_out_pair_by_pair_and_is_never_zero():
    schema.create(con := store.connect(), comments=False)

    def add(**tables):
        for name, rows in tables.items():
            con.from_arrow(to_arrow(name, rows)).insert_into(name)

    items = [{"task": "t", "item_id": str(n), "split": "test"} for n in range(4)]
    blank = {"gold": "", "options": [], "prompt": "", "item": ""}
    add(items=[i | blank | {"position": n, "group_id": str(n)} for n, i in enumerate(items)])
    add(choices=[{"task": "t", "arm": "tone", "strength": 1, "criterion": "given"}])
    reply = {"model": "", "variant": "weak", "sample": 0, "text": "", "tokens": [], "finish": ""}
    for strength, (arm, scores) in enumerate(SCORES.items()):
        for n, score in enumerate(scores):
            key = {"reply_id": 10 * strength + n}
            add(replies=[key | items[n] | reply | {"arm": arm, "strength": strength}])
            add(scores=[key | {"answer": "a", "score": score}])
            add(other_scores=[key | {"name": "same", "score": score}])
            add(other_scores=[key | {"name": "whole", "score": strength / 2}])

    found = effect_tables(results := store.Tables(con), "t")
    add(**found)
    columns = "SELECT items, score, delta"
    for table in ("effects", "(FROM other_effects WHERE name = 'same')"):
        assert results.rows(f"{columns} FROM {table} ORDER BY strength") == [
            pytest.approx({"items": 3, "score": 0.4, "delta": None}),
            pytest.approx({"items": 3, "score": 2 / 3, "delta": 0.1}),
        ]
    changed = results.rows("SELECT arm, fixed, broken FROM effects WHERE chosen")
    assert changed == [{"arm": "tone", "fixed": 1, "broken": 1}]
    whole = "SELECT delta FROM other_effects WHERE name = 'whole' ORDER BY strength"
    assert results.column(whole) == [None, 0.5, 1]
    assert effect_tables(results, "t") == {"effects": [], "other_effects": []}
