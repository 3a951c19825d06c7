"""A vector's candidates: the same vector made at each of the layers that dev chooses among."""

from collections import defaultdict

import numpy as np
import pyarrow as pa

from reasonscope.precompute.runtime.stage import Output, number
from reasonscope.store import Tables
from reasonscope.vectors import Vector

_IDENTITY = ["task", "item_id", "variant", "arm", "strength", "sample"]  # hashed into a reply's id
_ABOUT_A_REPLY = ("scores", "readouts", "other_scores")


def candidates(results: Tables) -> dict[str, dict[int, Vector]]:
    """Returns the stored candidates, by the name of their vector and then by layer, in order."""
    found: dict[str, dict[int, Vector]] = defaultdict(dict)
    for each in sorted(results.vectors(role="candidate").values(), key=lambda v: min(v.weights)):
        found[str(each.parent)][min(each.weights)] = each
    return dict(found)


def inherited(results: Tables, vector: Vector, candidate: Vector) -> Output:
    """Returns what a candidate did on dev as rows of `vector`, so that dev is not asked again.

    There are none if the two differ, as when a task's vector was fitted again with other noise.
    """
    ours, theirs = (list(each.at(1).values()) for each in (vector, candidate))
    if not np.array_equal(ours, theirs):
        return {}
    names = {"new": vector.name, "old": candidate.name}
    renamed = "SELECT * REPLACE ($new AS arm) FROM {} WHERE arm = $old ORDER BY ALL"
    tables = {
        table: results.arrow(renamed.format(table), names) for table in ("replies", "divergences")
    }
    replies = tables["replies"]
    identities = replies.select(_IDENTITY).to_pylist()
    ids = {
        old: number(*identity.values())
        for old, identity in zip(replies["reply_id"].to_pylist(), identities, strict=True)
    }
    for table in _ABOUT_A_REPLY:
        tables[table] = results.arrow(
            f"FROM {table} SEMI JOIN (FROM replies WHERE arm = ?) USING (reply_id) ORDER BY ALL",
            [candidate.name],
        )
    for table in ("replies", *_ABOUT_A_REPLY):
        new = pa.array([ids[old] for old in tables[table]["reply_id"].to_pylist()], pa.int64())
        tables[table] = tables[table].drop_columns("reply_id").append_column("reply_id", new)
    return tables
