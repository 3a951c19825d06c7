"""Draw the README's picture from the bundled example: where the trained vector's gain holds.

python benchmarks/picture.py docs/reach.png
"""

import argparse
from pathlib import Path

import vl_convert

from reasonscope.processes.launch import EXAMPLE
from reasonscope.store import Results
from reasonscope.views import charts, reach


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    out = parser.parse_args().out
    with Results(EXAMPLE) as run:
        spec = charts.to_spec(reach.exhibit(run, "deductive", "logic").draw())
    title = {"text": "What one trained vector does to SmolLM2-360M on logic puzzles", "offset": 14}
    page = {"title": title, "width": 560, "autosize": "pad", "background": "white", "padding": 16}
    out.write_bytes(vl_convert.vegalite_to_png(spec | page, scale=1.5))


if __name__ == "__main__":
    main()
