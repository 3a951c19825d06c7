"""The button that takes a vector from Live to the form for a new study."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import streamlit as st

from reasonscope.processes import uploads
from reasonscope.ui import selection, study_access
from reasonscope.vectors import Vector
from reasonscope.views.markup import md

_SUFFIX = ".safetensors"


def judge_button(make_vector: Callable[[], Vector], strength: float, model: str) -> None:
    """Shows "Judge this vector". `model` must be the backend's own word, never a visitor's."""
    on = study_access.allowed()
    hint = "Test it on many questions, against random directions." if on else study_access.OFF
    if not st.button("Judge this vector", icon=":material/gavel:", help=md(hint), disabled=not on):
        return
    vector = make_vector()
    with TemporaryDirectory() as folder:
        vector.save(path := Path(folder, f"vector{_SUFFIX}"))
        held = uploads.hold(uploads.plain_name(vector.name) + _SUFFIX, path.read_bytes(), [_SUFFIX])
    study_access.served.add(model)
    # An ablation has no strength. Half of Live's lets dev choose a gentler push.
    tried = f"{strength / 2:g}, {strength:g}" if strength and vector.mode != "ablate" else None
    selection.go("studies", judge="live", file=held.id, strengths=tried, model=model)
