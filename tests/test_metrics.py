import pytest

from vlmexp.evaluation.metrics import anls, exact_match


@pytest.mark.parametrize(
    ("prediction", "references", "exact", "similarity"),
    [
        (" Amber  BAKERY\n", ["amber bakery"], 1, 1),
        ("12.50.", ["12.50"], 0, 5 / 6),
        ("kitten", ["dog", "sitting"], 0, 4 / 7),
        ("b", ["a", "B"], 1, 1),
        ("abxy", ["abcd"], 0, 0),  # exactly at the threshold
        ("", ["a"], 0, 0),
    ],
)
def test_scores(prediction, references, exact, similarity):
    assert exact_match(prediction, references) == exact
    assert anls(prediction, references) == pytest.approx(similarity)
