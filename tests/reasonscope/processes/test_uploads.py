import os
import tomllib

import pytest

from reasonscope.errors import UserError
from reasonscope.processes import asking, launch, uploads


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("REASONSCOPE_CACHE", str(tmp_path))


@pytest.mark.parametrize("name", ["../../x.csv", "/tmp/x.CSV", "..\\x.csv", "~x\0.csv", ".x.csv"])
def test_a_name_leads_nowhere_but_into_its_own_folder(name, tmp_path):
    held = uploads.hold(name, b"a", [".csv"])
    assert held.path == tmp_path / "uploads" / held.id / "x.csv"
    assert uploads.find(held.id) == held and held.path.read_bytes() == b"a"


def test_only_an_id_finds_an_upload(tmp_path):
    held = uploads.hold("x.csv", b"a", [".csv"])
    for asked in ("", "..", "*", str(held.path.parent), f"../uploads/{held.id}", "0" * 32, "\0"):
        assert uploads.find(asked) is None


def test_the_limit_is_streamlits_too(monkeypatch):
    config = tomllib.loads((launch.APP.parent / ".streamlit/config.toml").read_text())
    assert config["server"]["maxUploadSize"] == uploads.MAX_MB
    with pytest.raises(UserError, match="over 32 MB"):
        uploads.hold("x.csv", bytes(32 * 2**20 + 1), [".csv"])
    with pytest.raises(UserError, match=r"one of \.csv"):
        uploads.hold("x.toml", b"a", [".csv"])


def test_the_upload_unused_for_longest_makes_room(monkeypatch):
    monkeypatch.setattr(uploads, "KEPT_MB", 1)
    first, second = (uploads.hold(f"{n}.csv", bytes(400_000), [".csv"]) for n in (1, 2))
    for time, held in enumerate((first, second)):
        os.utime(held.path.parent, (time, time))
    uploads.find(first.id)
    third = uploads.hold("3.csv", bytes(400_000), [".csv"])
    assert [uploads.find(held.id) for held in (first, second, third)] == [first, None, third]


def test_a_name_may_have_accents_however_they_are_spelt():
    assert uploads.plain_name("cafe\u0301 m²") == "café-m2"


@pytest.mark.parametrize(
    ("limit", "said"), [("MEMORY_GB", "1e-06 GB of memory"), ("TABLE_SECONDS", "1e-06 seconds")]
)
def test_reading_an_upload_is_stopped_at_a_limit(limit, said, monkeypatch):
    monkeypatch.setattr(asking, limit, 1e-6)
    with pytest.raises(UserError, match=f"was stopped at {said}"):
        asking.describe_table(uploads.hold("x.csv", b"a,b\n1,2", [".csv"]).path, None)
