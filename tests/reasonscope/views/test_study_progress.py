import re

from reasonscope.store.activity import Progress
from reasonscope.views import studies


def published(**states):
    return [{"stage": stage, "state": state} for stage, state in states.items()]


STALE = published(items="done", trained="done", sweep="running", verdicts="waiting")


def tags(stages, now):
    return re.findall(r">([^<]+)</span>", studies.step_tags(stages, now))


def test_the_steps_before_the_one_at_work_are_done_unless_they_failed():
    now = Progress("verdicts", 0, 96)
    done = ["✓ Read the questions", "✓ Prepare the vector", "✓ Try each strength"]
    assert tags(STALE, now) == [*done, "Reach a verdict"]
    assert tags(STALE, None)[2] == "Try each strength"
    failed = published(sae="failed", verdicts="waiting")
    assert tags(failed, now) == ["✗ sae", "Reach a verdict"]


def test_the_time_to_go_follows_the_rate_so_far_once_there_is_one():
    share, words = studies.progress(STALE, Progress("sweep", 100, 400, 120))
    assert share == 2.25 / 4 and "100 done of 400" in words and "about 6 min" in words
    assert "min" not in studies.progress(STALE, Progress("sweep", 1, 400, 120))[1]
    assert studies.progress([], Progress("items", 0, 0)) == (0, "Read the questions")
