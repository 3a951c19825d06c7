"""The dev and test questions that a vector must not be made from."""

import re
from collections import defaultdict
from collections.abc import Iterable

from reasonscope.precompute.tasks.task import Task

_START = 3  # words; a shorter prompt would be found in other questions by chance
_LABEL = re.compile(r"(?m)^\W*\w[).:\]]\s")  # of an option, which a task may have moved


def _words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.casefold()))


class HeldOut:
    """`question in held_out` says whether some dev or test prompt holds every line of a question,
    or is itself a part of it, as it is after a persona.

    Case, punctuation, the order of options and the words of the task's template do not matter.
    """

    def __init__(self, tasks: Iterable[Task] = ()) -> None:
        self._by_word: dict[str, list[str]] = defaultdict(list)
        self._by_start: dict[tuple[str, ...], set[str]] = defaultdict(set)
        for item in (item for task in tasks for item in task.items if item.split != "train"):
            prompt = f" {_words(' '.join(turn['content'] for turn in item.weak))} "
            for word in set(prompt.split()):
                self._by_word[word].append(prompt)
            if len(asked := _words(item.weak[-1]["content"]).split()) >= _START:
                self._by_start[tuple(asked[:_START])].add(f" {' '.join(asked)} ")

    def __contains__(self, question: str) -> bool:
        text = f" {_words(question)} "
        words = text.split()
        starts = {tuple(words[n : n + _START]) for n in range(len(words))}
        if any(asked in text for start in starts for asked in self._by_start.get(start, ())):
            return True
        lines = list(filter(None, map(_words, _LABEL.sub("", question).split("\n"))))
        # Only the prompts with its rarest word are searched, so that large tables stay quick.
        having = (self._by_word.get(word, []) for line in lines for word in line.split())
        prompts = min(having, key=len, default=[])
        return any(all(f" {line} " in prompt for line in lines) for prompt in prompts)
