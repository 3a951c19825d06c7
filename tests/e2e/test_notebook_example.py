"""The manual's notebook, in a real Jupyter kernel and on real weights."""

import nbformat
import pytest
from nbclient import NotebookClient
from paths import ROOT


@pytest.mark.slow
def test_the_notebook_goes_from_pairs_to_a_verdict_in_under_15_lines(tmp_path):
    notebook = nbformat.read(ROOT / "docs/first_verdict.ipynb", 4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert sum(len(cell.source.splitlines()) for cell in code) < 15
    NotebookClient(notebook, timeout=600).execute(cwd=tmp_path)

    plain, steered = code[1].outputs[-1].data["text/plain"].split("], [")
    assert plain.strip("[]") != steered.strip("[]")
    *streams, shown = code[2].outputs
    assert "left" in "".join(stream.text for stream in streams)  # the progress bar
    assert "shifts a bias" in shown.data["text/html"].lower() and "<svg" in shown.data["text/html"]
