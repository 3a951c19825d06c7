"""Vega-Lite as a picture that needs no script or network."""

import json
import re
import subprocess
import sys
from typing import Any

# The converter measures text in its own narrow font, while a viewer may show it in one as wide as
# DejaVu Sans. So the chart is laid out for larger letters, which are then drawn at their own size.
_ROOMIER = 1.25
_SIZES = {"labelFontSize": 11, "titleFontSize": 12}
_FONT_SIZE = re.compile(r'(<text [^>]*?font-size=")([\d.]+)')


def draw(spec: dict[str, Any]) -> str:
    """Returns a Vega-Lite chart as an SVG document."""
    import vl_convert

    config = spec["config"]
    sized = {part: _SIZES | config.get(part, {}) for part in ("axis", "legend")}
    whole = spec | {
        "width": 560,
        "autosize": "pad",
        "config": config | sized | {"text": {"fontSize": 11}},
    }
    roomy = json.loads(json.dumps(whole), object_hook=_enlarged)
    drawn = vl_convert.vegalite_to_svg(roomy, allowed_base_urls=[])
    return _FONT_SIZE.sub(lambda found: f"{found[1]}{float(found[2]) / _ROOMIER:g}", drawn)


def _enlarged(part: dict[str, Any]) -> dict[str, Any]:
    def larger(size: Any) -> Any:
        return (
            {"expr": f"{_ROOMIER} * ({size['expr']})"}
            if isinstance(size, dict)
            else _ROOMIER * size
        )

    return part | {key: larger(part[key]) for key in (*_SIZES, "fontSize") if key in part}


def draw_apart(spec: dict[str, Any]) -> bytes:
    """Draws in another process, as the converter's JavaScript engine never gives memory back."""
    command = [sys.executable, "-P", __file__]
    return subprocess.check_output(command, input=json.dumps(spec).encode())


if __name__ == "__main__":
    sys.stdout.buffer.write(draw(json.load(sys.stdin)).encode())
