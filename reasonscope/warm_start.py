"""Streamlit's command line, with the pages' libraries loading while the browser loads its own."""

import gc
import importlib
import threading

from streamlit.web.cli import main


def _load() -> None:
    for name in ("shell", "generation_widgets", "findings"):
        importlib.import_module(f"reasonscope.{name}")
    gc.freeze()  # or each full collection would walk these libraries, in the middle of a click


if __name__ == "__main__":
    threading.Thread(target=_load, daemon=True).start()
    main(prog_name="streamlit")
