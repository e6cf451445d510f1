"""Scores for one answer against its accepted forms. Case, runs of white space and any thinking are ignored."""

from collections.abc import Callable, Sequence

from rapidfuzz.distance import Levenshtein

ANLS_THRESHOLD = 0.5


def exact_match(prediction: str, references: Sequence[str]) -> float:
    return float(_normalised(prediction) in map(_normalised, references))


def anls(prediction: str, references: Sequence[str]) -> float:
    """DocVQA's normalised Levenshtein similarity to the nearest reference; zero if half or more would need editing."""
    distance = min(Levenshtein.normalized_distance(_normalised(prediction), _normalised(r)) for r in references)
    return 1 - distance if distance < ANLS_THRESHOLD else 0.0


METRICS: dict[str, Callable[[str, Sequence[str]], float]] = {"exact_match": exact_match, "anls": anls}


def _normalised(text: str) -> str:
    return " ".join(text.rpartition("</think>")[2].lower().split())
