"""What the Live page offers: vectors, prompts, slider stops and recorded sweeps."""

import json
import re
import shlex
from collections.abc import Mapping
from difflib import SequenceMatcher
from typing import Any
from urllib.parse import urlsplit

import pandas as pd

from reasonscope.store import Results
from reasonscope.vectors import OFFERED, UNSTEERED

Messages = list[dict[str, str]]
Marks = list[tuple[int, int]]

GENERAL_PROMPTS = ("How was your day?", "Explain why the sea is salty.")
_MODES = {
    "ablate": "{} is projected out, in full, at every strength but 0.",
    "clamp": "{} is clamped: strength sets the projection on it, and 0 leaves that alone.",
}
_RECORDED_ITEMS = 200
_SHARED_WORDS = 3  # fewer in a row are a coincidence


def mismatch(health: Mapping[str, Any], run: Results | None) -> str | None:
    """Returns why the backend that reports `health` cannot use this run's vectors, or None."""
    if run is None or run.run["model"] is None:
        return None
    served, wanted = health["model"], run.run["model"]
    if served == wanted:
        revisions = health["revision"], run.run["revision"]
        if None in revisions or revisions[0] == revisions[1]:
            return None
        served, wanted = (f"{served} at revision {revision:.8}" for revision in revisions)
    return f"The backend serves {served}, but this run's vectors belong to {wanted}."


def remedy(run: Results | None, url: str) -> str:
    """Returns how to start a backend for this run at the address where the page looks for one."""
    source = ["--run", str(run.path)] if run and run.run["model"] else ["--model", "MODEL"]
    port = ["--port", str(number)] if (number := urlsplit(url).port) else []
    command = shlex.join(["reasonscope", "serve", *source, *port])
    return f"To steer live, forward that port from your GPU's machine, or start: {command}"


def offered(run: Results | None, health: Mapping[str, Any], also: str | None) -> list[str]:
    """Returns the names of the vectors to offer: the run's, or failing that the backend's.

    Those with example prompts come first. The vector `also` is offered whatever its role.
    """
    sql = """SELECT name FROM vectors WHERE role IN ? OR name = ?
        GROUP BY name ORDER BY name NOT IN (SELECT vector FROM example_prompts), name"""
    own = run.column(sql, [list(OFFERED), also]) if run else []
    return own or [name for name in health["vectors"] if name in health["offered"] or name == also]


def steering(run: Results | None, weights: Mapping[str, float]) -> list[dict[str, Any]]:
    """Returns a request's `steering` for a mix of vectors, given each one's weight by name.

    The run's vectors go by value, as the backend's run may have others under the same names.
    """
    entries: list[dict[str, Any]] = []
    own = run.vectors(name=list(weights)) if run else {}
    part = run and run.study["thinking"]["steer"]
    for name, weight in weights.items():
        if (vector := own.get(name)) is None:
            entries.append({"vector": name, "strength": weight})
            continue
        how = {"mode": vector.mode, "steer_from": vector.steer_from, "part": part}
        how |= {"site": vector.site, "head": vector.head}
        for layer, values in vector.at(1).items():
            entries.append({"values": values.tolist(), "layer": layer, "strength": weight, **how})
    return entries


def examples(run: Results | None, vector: str) -> dict[str, Messages]:
    """Returns prompts that suit a vector, by label: the study's own, or items of its task."""
    prompts, items = [], []
    if run:
        prompts = run.column("SELECT prompt FROM example_prompts WHERE vector = ?", [vector])
        items = run.rows(
            """SELECT item_id, item FROM items SEMI JOIN (
                SELECT task FROM vectors WHERE name = $1
                UNION SELECT task FROM trained_vectors WHERE vector = $1
            ) USING (task) WHERE split = 'test' ORDER BY position LIMIT 3""",
            [vector],
        )
    found = {text: [{"role": "user", "content": text}] for text in prompts or GENERAL_PROMPTS}
    return {f"Item {row['item_id']}": json.loads(row["item"])["weak"] for row in items} | found


def reach(run: Results | None, name: str) -> float:
    """Returns the slider's end. Text collapses near one residual norm; a raw vector expects 1."""
    vector = run and run.vectors(name=name).get(name)
    return 2.0 if vector and vector.residual_norm is None else 0.6


def meanings(run: Results | None, names: list[str]) -> str:
    """Returns a sentence on what strength does to each of these vectors that is not added."""
    own = run.vectors(name=names) if run else {}
    return " ".join(_MODES[v.mode].format(name) for name, v in own.items() if v.mode in _MODES)


def stops(largest: float, device: str, include: float | None = None) -> list[float]:
    """Returns the slider's strengths, evenly spaced around 0, with one moved to `include`.

    A GPU gets more of them, as its step costs about the same for 31 rows as for 3.
    """
    side = 15 if device == "cuda" else 2
    found = [float(f"{largest * n / side:.3g}") for n in range(-side, side + 1)]
    if include:
        found[found.index(nearest(found, include))] = include
    return found


def nearest(strengths: list[float], wanted: float) -> float:
    """Returns the strength that is closest to `wanted`, other than 0."""
    return min(filter(None, strengths), key=lambda strength: abs(strength - wanted))


def differences(a: str, b: str) -> tuple[Marks, Marks]:
    """Returns, for each text, the character spans that the other lacks."""
    words = [list(re.finditer(r"[\w']+|\S", text)) for text in (a, b)]
    in_a, in_b = ([word[0] for word in each] for each in words)
    matcher = SequenceMatcher(None, in_a, in_b, autojunk=False)
    marks: tuple[Marks, Marks] = ([], [])
    done = (0, 0)
    for i, j, size in matcher.get_matching_blocks():
        at_an_end = (i, j) == (0, 0) or (i + size, j + size) == (len(in_a), len(in_b))
        if size >= _SHARED_WORDS or at_an_end:
            for side, start, stop in zip((0, 1), done, (i, j), strict=True):
                if start < stop:
                    marks[side].append((words[side][start].start(), words[side][stop - 1].end()))
            done = (i + size, j + size)
    return marks


def feature_frame(features: list[dict[str, Any]]) -> pd.DataFrame:
    """Returns the features that the backend reports as a table, with each one's change."""
    frame = pd.DataFrame(features).rename(columns=str.capitalize)
    return frame.assign(Change=frame["Steered"] - frame["Unsteered"])


def recorded_items(run: Results, task: str, vector: str, first: str | None) -> list[str]:
    """Returns items swept with a vector: `first`, then those with the most varied replies."""
    return run.column(
        """SELECT item_id FROM replies
        WHERE task = ? AND arm = ? AND variant = 'weak' AND sample = 0
            AND split NOT IN ('harder', 'reworded') GROUP BY item_id
        ORDER BY item_id IS DISTINCT FROM ?, count(*) DESC, count(DISTINCT hash(text)) DESC, item_id
        LIMIT ?""",
        [task, vector, first, _RECORDED_ITEMS],
    )


def recorded(run: Results, task: str, vector: str, item_id: str) -> tuple[str, dict[float, str]]:
    """Returns an item's prompt, and its greedy reply at each strength."""
    prompt = run.value("SELECT prompt FROM items WHERE task = ? AND item_id = ?", [task, item_id])
    rows = run.rows(
        """SELECT strength, text FROM replies WHERE task = ? AND item_id = ? AND arm IN ?
        AND variant = 'weak' AND sample = 0 ORDER BY strength""",
        [task, item_id, [vector, UNSTEERED]],
    )
    return prompt, {row["strength"]: row["text"] for row in rows}
