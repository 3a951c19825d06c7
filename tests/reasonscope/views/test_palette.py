"""The colours of a chart's series."""

from reasonscope.views.markup import GREY
from reasonscope.views.palette import colours


def test_no_two_controls_share_a_grey():
    found = colours(["Random directions", "Shuffled labels", "unsteered", "logic"])
    assert found["Random directions"] == GREY and len(set(found.values())) == 4
