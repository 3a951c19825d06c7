"""What the titles and sentences on a claim's reach say, given its places."""

from reasonscope.views import reach


def place(kind, status, behaviour=False, **more):
    about = {"task": "t", "arm": "v", "by_column": None, "phrase": "on other"}
    return about | {"kind": kind, "status": status, "behaviour": behaviour} | more


def test_a_task_that_measures_something_else_is_no_place_where_a_claim_fails():
    tone = [place("test", "holds", True), place("task", "absent"), place("task", "absent")]
    assert "0 of" not in reach._title(tone)
    logic = [place("test", "holds"), place("reworded", "holds"), place("task", "absent", True)]
    assert reach._title(logic).endswith("in 1 of 1 further place")


def test_a_cost_that_the_headline_names_is_not_denied():
    fall = {"score_change": -0.08, "score_change_high": -0.02, "score_name": "accuracy"}
    places = [place("test", "holds", True), place("task", "not shown", **fall)]
    assert reach._tell(places) == "It may have a cost on other (8 points of accuracy)."
    assert reach._tell([places[0], place("task", "breaks")]) == "It breaks the text on other."
