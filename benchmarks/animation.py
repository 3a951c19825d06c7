"""Records the README's animation of the Live page: python benchmarks/animation.py [OUT.webp]

It serves the bundled example's model with its real weights, and drives the dashboard in Chromium.
"""

import io
import re
import sys
import time
from pathlib import Path

from PIL import Image
from playwright.sync_api import expect

from reasonscope.processes.launch import EXAMPLE
from reasonscope.store import Results
from reasonscope.views.live.setup import Decoding, Named, Setup

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests/support"))

import browser  # noqa: E402
import serving  # noqa: E402

WINDOW = {"width": 1240, "height": 1300}
TURNS = ("How was your day?", "Why was that?")
WRITING_MS = 90  # each frame of a reply is shown this long, however long the model took


class Film:
    """Frames of the page beside the menu, from its first control down."""

    def __init__(self, page):
        self.page, self.frames, self.lengths = page, [], []
        box = page.get_by_test_id("stSlider").bounding_box()
        self.clip = {"x": box["x"] - 24, "y": box["y"] - 14, "width": box["width"] + 48}
        self.clip["height"] = 620

    def shoot(self, milliseconds):
        picture = self.page.screenshot(clip=self.clip, caret="hide")
        self.frames.append(Image.open(io.BytesIO(picture)).convert("RGB"))
        self.lengths.append(milliseconds)

    def say(self, text):
        """Types a message, and films the replies until they are written and shaded."""
        box, words = self.page.get_by_placeholder("Write a message"), text.split()
        for count in range(1, len(words) + 1):
            box.fill(" ".join(words[:count]))
            self.shoot(110)
        box.press("Enter")
        expect(self.page.get_by_text(re.compile("^Writing"))).to_be_visible()
        while self.page.get_by_text(re.compile("^Writing")).count():
            self.shoot(WRITING_MS)
            time.sleep(0.1)
        self.hold(2200)

    def hold(self, milliseconds):
        expect(self.page.get_by_text("Each token is shaded")).to_be_attached()
        browser.settle(self.page)
        self.shoot(milliseconds)

    def save(self, path):
        first, *rest = self.frames
        first.save(path, save_all=True, append_images=rest, duration=self.lengths, quality=80)


def main(out):
    with Results(EXAMPLE) as run:
        model = run.run["model"]
    setup = Setup(model=model, sources=[Named(vector="tone")], decoding=Decoding(max_tokens=36))
    with (
        serving.backend(model, memory_gb=None) as backend,
        browser.open_chromium() as chromium,
        browser.serve(chromium, [EXAMPLE], backend.url) as dashboard,
        browser.open_window(chromium) as page,
    ):
        page.set_viewport_size(WINDOW)
        film = Film(dashboard.visit(f"live?setup={setup.packed()}&strength=0.3", page=page))
        film.shoot(700)
        film.say(TURNS[0])
        for _ in range(2):
            page.get_by_role("slider").press("ArrowLeft")
            browser.settle(page)
        film.hold(2200)
        for _ in range(2):
            page.get_by_role("slider").press("ArrowRight")
            browser.settle(page)
        film.hold(700)
        film.say(TURNS[1])
        film.lengths[-1] = 4000
    film.save(out)
    seconds, size = sum(film.lengths) / 1000, out.stat().st_size / 1000
    print(f"Wrote {out}: {len(film.frames)} frames, {seconds:.0f} s, {size:.0f} kB")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else ROOT / "docs/live.webp")
