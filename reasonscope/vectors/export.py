"""A run's vector as a file that holds exactly what steering adds."""

import math
from pathlib import Path

from reasonscope.errors import UserError
from reasonscope.store import Results
from reasonscope.vectors import OFFERED, Vector
from reasonscope.vectors.files import write_vectors

_STARTS = {
    "generated": "only generated tokens",
    "last_prompt_token": "from the last prompt token on",
    "prompt": "the prompt too",
}


def export_vector(
    results: Results, name: str, out: Path, strength: float | None = None, force: bool = False
) -> str:
    """Writes the file, and says what it holds. Only `force` replaces a file that is no export."""
    vectors, run = results.vectors(), results.run
    if name not in vectors:
        names = [n for n, v in vectors.items() if v.role in OFFERED]
        raise UserError(f"This run has no vector {name}. It has: {', '.join(names) or 'none'}.")
    vector, part = vectors[name], results.study["thinking"]["steer"]
    strength = _chosen(results, vector) if strength is None else strength
    if not (strength and math.isfinite(strength)):
        raise UserError(f"--strength {strength:g} would steer nothing. Give a number other than 0.")
    gguf = out.suffix.lower() == ".gguf"
    if gguf and vector.mode != "add":
        done = "projected out" if vector.mode == "ablate" else "clamped"
        raise UserError(f"llama.cpp only adds vectors, and {name} is {done}. Use .safetensors.")

    if gguf and vector.site != "resid":
        raise UserError(f"llama.cpp cannot steer {vector.place}. Use .safetensors.")

    values = vector.at(strength)
    about = {"model": run["model"], "vector": name, "strength": f"{strength:g}"}
    about |= {"mode": vector.mode, "steer_from": vector.steer_from, "site": vector.site}
    about |= {} if vector.head is None else {"head": str(vector.head)}
    about |= {k: x for k, x in (("method", vector.method), ("seen", vector.seen)) if x}
    write_vectors(out, values, run["model_type"], about, force)
    how = {
        "add": f"already scaled to strength {strength:g}",
        "ablate": "to project out",
        "clamp": f"to project out and then add, already scaled to strength {strength:g}",
    }[vector.mode]
    lines = [
        f"Wrote {out}: {name} at {vector.place}, {how}.",
        f"This run steered {_STARTS[vector.steer_from]}"
        + f", in the {part} alone" * (part != "both")
        + ".",
    ]
    if gguf and vector.steer_from != "prompt":
        lines.append("llama.cpp also steers the prompt, so its text will differ.")
    return " ".join(lines)


def _chosen(results: Results, vector: Vector) -> float:
    chosen = results.column(
        "SELECT DISTINCT strength FROM choices WHERE arm = ? AND task = coalesce(?, task)",
        [vector.name, vector.task],
    )
    if len(chosen) == 1 or vector.mode == "ablate":
        return chosen[0] if chosen else 1.0
    why = (
        "was given a different strength on each task" if chosen else "has no strength chosen on dev"
    )
    raise UserError(f"{vector.name} {why}. Add one, such as --strength 0.2.")
