"""The weights of the SAEs that a run keeps in its files folder. This needs no torch."""

from pathlib import Path

import safetensors

from reasonscope.errors import UserError
from reasonscope.store import FILES, Results
from reasonscope.vectors import Vector


def sae_weights(results: Results, name: str) -> Path | None:
    """The file of the run's SAE with this name, or None if its folder has none."""
    # The name is looked up among the folder's files, so that a results file cannot name a path.
    kept = (results.path.parent / FILES).glob("sae-*.safetensors")
    return next((path for path in kept if path.stem == name), None)


def decoder_row(results: Results, name: str, feature: int) -> Vector | None:
    """A feature's direction, unscaled. None unless the run keeps that SAE's decoder as floats."""
    saes = results.rows("FROM saes WHERE ? IN (name, neuronpedia)", [name])
    if not (saes and (path := sae_weights(results, saes[0]["name"]))):
        return None
    if feature >= saes[0]["width"]:
        raise UserError(f"This SAE's features run from 0 to {saes[0]['width'] - 1:,}.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            decoder = file.get_slice("W_dec")
            row = decoder[feature] if decoder.get_dtype() in ("F16", "F32") else None
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(f"Cannot read {path}: {error}. Copy the run again.") from None
    return None if row is None else Vector({saes[0]["layer"]: row}, f"feature-{feature}")
