"""Vega-Lite as a picture that needs no script or network."""

import json
import subprocess
import sys
from typing import Any


def draw(spec: dict[str, Any]) -> str:
    """Returns a Vega-Lite chart as an SVG document."""
    import vl_convert

    return vl_convert.vegalite_to_svg(spec | {"width": 560}, allowed_base_urls=[])


def draw_apart(spec: dict[str, Any]) -> bytes:
    """Draws in another process, as the converter's JavaScript engine never gives memory back."""
    command = [sys.executable, "-P", __file__]
    return subprocess.check_output(command, input=json.dumps(spec).encode())


if __name__ == "__main__":
    sys.stdout.buffer.write(draw(json.load(sys.stdin)).encode())
