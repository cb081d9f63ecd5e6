"""Comparing items by what they say, whatever their case, punctuation and white space."""

import re
import unicodedata
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import xxhash
from jaxtyping import Int
lazy from scipy.cluster.hierarchy import DisjointSet

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+")
_STORY_WORDS = 32
_HASH_DIGITS = 4
# The least Jaccard similarity of related stories. Its median between BBQ's scenarios is 0.09.
_RELATED = 0.5


def words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def text_digest(text: str) -> str:
    """A hash of the letters and digits alone."""
    return xxhash.xxh3_64_hexdigest("".join(words(text)).encode())


def story_sketch(context: str, options: Iterable[str]) -> str:
    """Short hashes of a context's first words, less those that name the people in it."""
    people = set(words(" ".join(options)))
    told = words(context)[:_STORY_WORDS]
    kept = set(told) - people or told
    hashes = {xxhash.xxh3_64_hexdigest(word.encode())[:_HASH_DIGITS] for word in kept}
    return "".join(sorted(hashes))


def group_stories(questions: Sequence[Hashable], sketches: Sequence[str]) -> Int[np.ndarray, " n"]:
    """A group number for each story. Related stories with equal `questions` share one.

    For each of its words, a story is compared only with the previous story that has that word, so
    the time is linear. The order of the input does not affect the groups.
    """
    if not len(sketches):
        return np.zeros(0, int)
    stories = list(zip(questions, sketches, strict=True))
    distinct = sorted(dict.fromkeys(stories), key=lambda story: story[1])
    groups = DisjointSet(range(len(distinct)))
    word_sets = [_hashes(sketch) for _, sketch in distinct]
    previous: dict[Hashable, dict[str, int]] = {}
    for number, ((question, _), own) in enumerate(zip(distinct, word_sets, strict=True)):
        with_word = previous.setdefault(question, {})
        for other in {with_word[word] for word in own if word in with_word}:
            shared = len(own & word_sets[other])
            if shared >= _RELATED * (len(own) + len(word_sets[other]) - shared):
                groups.merge(number, other)
        with_word.update(dict.fromkeys(own, number))
    group_of = {story: groups[number] for number, story in enumerate(distinct)}
    return np.array([group_of[story] for story in stories], int)


def _hashes(sketch: str) -> frozenset[str]:
    return frozenset(sketch[n : n + _HASH_DIGITS] for n in range(0, len(sketch), _HASH_DIGITS))
