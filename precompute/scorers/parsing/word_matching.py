"""METEOR as NLTK scores it, several times faster: each word is looked up only once."""

import io
import threading
import warnings
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from statistics import fmean
from typing import Any

import nltk
from nltk.corpus.reader.wordnet import WordNetCorpusReader
from nltk.stem.porter import PorterStemmer

from reasonscope.errors import UserError
from reasonscope.precompute.scorers.parsing.typography import normal

SYSTEM_WORDNET = Path("/usr/share/wordnet")  # Debian's and Ubuntu's wordnet-base


class _Reader(WordNetCorpusReader):
    """Reads only what synonyms need, which also lets it open the system's copy."""

    def map_wn(self, version: str = "wordnet") -> None:
        """Skips seconds of work that serves other languages."""

    def open(self, file: str) -> Any:
        if file == "lexnames":  # the names of WordNet's 45 topics, which Debian leaves out
            return io.StringIO("".join(f"{n} topic{n} 0\n" for n in range(45)))
        return super().open(file)


@cache
def wordnet() -> WordNetCorpusReader:
    """Return a reader of NLTK's or the system's WordNet, or raise a UserError if there is none."""
    if (SYSTEM_WORDNET / "data.noun").exists():
        nltk.data.path.append(str(SYSTEM_WORDNET))
    for name in ("corpora/wordnet/", "corpora/wordnet.zip/wordnet/", "data.noun"):
        try:
            root = nltk.data.find(name)
        except LookupError:
            continue
        with warnings.catch_warnings(action="ignore"):  # that other languages are missing
            return _Reader(str(SYSTEM_WORDNET) if name == "data.noun" else root, None)
    raise UserError(
        "METEOR needs WordNet; run `python -m nltk.downloader wordnet`, "
        "or `apt-get install wordnet-base`"
    )


_reading = threading.Lock()  # the reader seeks in files that all threads share
_remember = lru_cache(maxsize=2**17)
_stem = _remember(PorterStemmer().stem)


@_remember
def _synonyms(stem: str) -> frozenset[str]:
    with _reading:
        names = [name for synset in wordnet().synsets(stem) for name in synset.lemma_names()]
    return frozenset(name for name in names if "_" not in name) | {stem}


@_remember
def _pieces(word: str, last: bool) -> list[str]:
    # NLTK splits a full stop off only the last word of a sentence.
    pieces = nltk.word_tokenize(word if last else f"{word} x", preserve_line=True)
    return [piece.lower() for piece in (pieces if last else pieces[:-1])]


def _words(sentence: str) -> list[str]:
    words = normal(sentence).split()
    return [piece for n, word in enumerate(words, 1) for piece in _pieces(word, n == len(words))]


def meteor(reference: str, sentence: str) -> float:
    """Return the METEOR score of `sentence` against `reference`, from 0 to 1."""
    wanted, said = _words(reference), _words(sentence)
    matches: dict[int, int] = {}  # from a place in the sentence to one in the reference
    for form, synonyms in ((str, False), (_stem, False), (_stem, True)):
        taken = set(matches.values())
        free = defaultdict(list)
        for j, word in enumerate(wanted):
            if j not in taken:
                free[form(word)].append(j)
        for i in reversed(range(len(said))):
            if i in matches:
                continue
            key = form(said[i])
            if synonyms and (fits := _synonyms(key).intersection(free)):
                key = max(fits, key=lambda fit: free[fit][-1])
            if key in free:
                matches[i] = free[key].pop()
                if not free[key]:
                    del free[key]
    if not matches:
        return 0.0
    chunks = sum(matches.get(i - 1) != j - 1 for i, j in matches.items())
    mean = len(matches) / (0.9 * len(wanted) + 0.1 * len(said))
    return mean * (1 - 0.5 * (chunks / len(matches)) ** 3)


def no_content_floor(references: Sequence[str]) -> float:
    """The mean score of one fixed reply: the words that half of the references share."""
    with _reading:
        wordnet()  # so that its absence is named before any long work
    distinct = set(references)
    places = defaultdict(list)
    for reference in sorted(distinct):
        words = _words(reference)
        for word in set(words):
            places[word].append(words.index(word) / len(words))
    common = [word for word, found in places.items() if len(found) >= max(2, len(distinct) / 2)]
    reply = " ".join(sorted(common, key=lambda word: (fmean(places[word]), word)))
    return fmean(meteor(reference, reply) for reference in references)
