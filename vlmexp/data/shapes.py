"""Coloured shapes drawn from a seed: enough to align a new model on a CPU."""

import io
import math
import random
from collections.abc import Iterator
from typing import Any

from PIL import Image, ImageDraw

SIDE = 224
COLOURS = {
    "red": "#d62828",
    "green": "#2a9d3f",
    "blue": "#1d4ed8",
    "yellow": "#f2c500",
    "purple": "#8e3bb5",
    "black": "#111",
}
CORNERS = {"triangle": 3, "square": 4, "star": 10, "circle": 60}
COUNTS = {"one": 1, "two": 2, "three": 3}
QUESTIONS = {
    "colour": "What colour are the shapes?",
    "shape": "Which shape is shown?",
    "count": "How many shapes are there?",
}


def caption_rows() -> Iterator[dict[str, Any]]:
    for image, facts in _pictures(384, seed=0):
        plural = "" if facts["count"] == "one" else "s"
        yield {"image": image, "caption": "{count} {colour} {shape}{plural}.".format(**facts, plural=plural)}


def question_rows(count: int = 384, seed: int = 0) -> Iterator[dict[str, Any]]:
    """Three on each picture."""
    for image, facts in _pictures(count, seed):
        for field, question in QUESTIONS.items():
            yield {"image": image, "question": question, "answer": facts[field], "field": field}


def unseen_question_rows() -> Iterator[dict[str, Any]]:
    return question_rows(64, seed=1)


def _pictures(count: int, seed: int) -> Iterator[tuple[bytes, dict[str, str]]]:
    rng = random.Random(seed)
    for _ in range(count):
        facts = {"colour": rng.choice([*COLOURS]), "shape": rng.choice([*CORNERS]), "count": rng.choice([*COUNTS])}
        picture = Image.new("RGB", (SIDE, SIDE), tuple(rng.randrange(225, 256) for _ in "rgb"))
        for quarter in rng.sample(range(4), COUNTS[facts["count"]]):
            x, y = ((half + 0.5) * SIDE / 2 + rng.uniform(-10, 10) for half in divmod(quarter, 2))
            outline = _outline(facts["shape"], x, y, rng.uniform(30, 44), math.pi / 4 + rng.uniform(-0.3, 0.3))
            ImageDraw.Draw(picture).polygon(outline, COLOURS[facts["colour"]])
        picture.save(png := io.BytesIO(), "PNG", compress_level=1)
        yield png.getvalue(), facts


def _outline(shape: str, x: float, y: float, radius: float, turn: float) -> list[tuple[float, float]]:
    points = []
    for corner in range(CORNERS[shape]):
        angle = turn + 2 * math.pi * corner / CORNERS[shape]
        reach = radius * (0.45 if shape == "star" and corner % 2 else 1)
        points.append((x + reach * math.cos(angle), y + reach * math.sin(angle)))
    return points
