"""What Live offers for a run and a backend: vectors, prompts, strengths and a first set-up."""

import json
import shlex
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from reasonscope.evidence.interest import best_first
from reasonscope.store import Results
from reasonscope.vectors import OFFERED, Vector
from reasonscope.views.live.setup import Decoding, Setup, Source

GENERAL_PROMPTS = ("How was your day?", "Explain why the sea is salty.")
_MODES = {
    "ablate": "{} is projected out, in full, at every strength but 0.",
    "clamp": "{} is clamped: strength sets the projection on it, and 0 leaves that alone.",
}

Health = Mapping[str, Any]


def mismatch(health: Health, model: str | None, run: Results | None) -> str | None:
    """Returns why the backend cannot steer a set-up of this model and run, or None if it can."""
    served, wanted = health["model"], model or health["model"]
    if served == wanted:
        revisions = health["revision"], run and run.run["revision"]
        if None in revisions or revisions[0] == revisions[1]:
            return None
        served, wanted = (f"{served} at revision {revision:.8}" for revision in revisions)
    whose = "this run's vectors belong to" if run else "this set-up was made for"
    return f"The backend serves {served}, but {whose} {wanted}."


def serve_command(run: Results | None, url: str) -> str:
    """Returns the command that serves this run at the address where the page looks for it."""
    source = ["--run", str(run.path)] if run else ["--model", "MODEL"]
    port = ["--port", str(number)] if (number := urlsplit(url).port) else []
    return shlex.join(["reasonscope", "serve", *source, *port])


def offered(run: Results | None, health: Health | None) -> list[str]:
    """Returns the names of the vectors to offer, the best first: the run's, or the backend's."""
    sql = "SELECT DISTINCT name FROM vectors WHERE role IN ? ORDER BY name"
    if run and (own := run.column(sql, [list(OFFERED)])):
        return list(dict.fromkeys([name for _, name in best_first(run) if name in own] + own))
    return [name for name in health["vectors"] if name in health["offered"]] if health else []


def examples(run: Results | None, vector: str | None) -> dict[str, str]:
    """Returns first messages that suit a vector, by label: the study's own, and its task's."""
    prompts, items = [], []
    if run and vector:
        prompts = run.column("SELECT prompt FROM example_prompts WHERE vector = ?", [vector])
        items = run.rows(
            """SELECT item_id, item FROM items SEMI JOIN (
                SELECT task FROM vectors WHERE name = $1
                UNION SELECT task FROM trained_vectors WHERE vector = $1
            ) USING (task) WHERE split = 'test' ORDER BY position LIMIT 3""",
            [vector],
        )
    asked = {f"Item {row['item_id']}": json.loads(row["item"])["weak"] for row in items}
    alone = {label: turns[0]["content"] for label, turns in asked.items() if len(turns) == 1}
    return {text: text for text in prompts or GENERAL_PROMPTS} | alone


def side(health: Health | None) -> int:
    """Returns the slider's stops on each side of 0. A GPU writes 31 replies about as fast as 3."""
    return 15 if health and health["device"] == "cuda" else 2


def blank(run: Results | None, health: Health | None) -> Setup:
    """Returns a set-up with no vector and no turn, which asks the model as the run's study does."""
    tokens = 256 if health and health["device"] == "cuda" else 48
    if run is None:
        return Setup(
            model=health["model"] if health else None, decoding=Decoding(max_tokens=tokens)
        )
    thinking, template = run.study["thinking"], run.study["chat_template"]
    decoding = Decoding.checked(
        max_tokens=tokens, thinking_budget=thinking["budget"], chat_template_kwargs=template
    )
    return Setup.checked(model=run.run["model"], part=thinking["steer"], decoding=decoding)


def led_by(setup: Setup, source: Source, vector: Vector | None, run: Results | None) -> Setup:
    """Returns the set-up with this source first, and a slider to suit it.

    Text collapses near one residual norm, while a `vector` with no such scale expects 1. The slider
    starts at the strength that dev chose, if there is one.
    """
    largest = 2.0 if vector and vector.residual_norm is None else 0.6
    chosen = {}
    if run and vector:
        rows = run.rows("SELECT task, strength FROM choices WHERE arm = ?", [source.label])
        chosen = {(row["task"], source.label): row["strength"] for row in rows}
    best = [chosen[pair] for pair in best_first(run) if pair in chosen] if run and chosen else []
    strength = next(iter(best), largest / 2)
    others = [each for each in setup.sources[1:] if each.key != source.key]
    return setup.changed(
        sources=(source, *others), largest=largest, strength=strength, extra=strength
    )


def meanings(vectors: list[Vector]) -> str:
    """Returns a sentence on what strength does to each of these vectors that is not added."""
    return " ".join(_MODES[v.mode].format(v.name) for v in vectors if v.mode in _MODES)
