"""Small invoices drawn from a seed, for the demo and the benchmark."""

import io
import random
from collections.abc import Iterator
from datetime import date, timedelta
from typing import Any

from PIL import Image, ImageDraw, ImageFont

_NAMES = ["Amber", "Birch", "Cedar", "Delta", "Ember", "Fjord", "Granite", "Harbor", "Indigo", "Juniper", "Maple"]
_TRADES = ["Bakery", "Garage", "Books", "Lighting", "Textiles", "Printing", "Timber", "Optics", "Foods"]
_GOODS = ["Paper", "Cable", "Paint", "Labels", "Boxes", "Filters", "Lamps", "Brushes", "Tape"]
_INKS = ["#1d3557", "#2a6041", "#7b2d26", "#3d348b"]

QUESTIONS = {
    "customer": "Who has to pay this invoice?",
    "number": "What is the invoice number?",
    "due": "By when must it be paid?",
    "total": "How much has to be paid?",
}


def invoice_rows(count: int = 60, seed: int = 0) -> Iterator[dict[str, Any]]:
    """Four questions on each of `count` invoices, with the picture as PNG bytes."""
    rng = random.Random(seed)
    for _ in range(count):
        picture, answers = draw_invoice(rng)
        png = io.BytesIO()
        picture.save(png, "PNG", compress_level=1)
        for field, question in QUESTIONS.items():
            yield {"image": png.getvalue(), "question": question, "answer": answers[field], "field": field}


def draw_invoice(rng: random.Random) -> tuple[Image.Image, dict[str, str]]:
    """Each answer has a look-alike on the page: the seller, the order number, the date of issue, the subtotal."""
    seller, customer = (f"{name} {rng.choice(_TRADES)}" for name in rng.sample(_NAMES, 2))
    issued = date(2025, 1, 1) + timedelta(rng.randrange(365))
    prices = {good: rng.randrange(500, 20000) / 100 for good in rng.sample(_GOODS, rng.randint(1, 3))}
    subtotal = sum(prices.values())
    answers = {
        "customer": customer,
        "number": f"INV-{rng.randrange(1000, 10000)}",
        "due": str(issued + timedelta(rng.choice([14, 30, 60]))),
        "total": f"{subtotal * 1.2:.2f}",
    }
    header = [
        ("Invoice no.", answers["number"]),
        ("Order no.", f"PO-{rng.randrange(1000, 10000)}"),
        ("Issued", str(issued)),
        ("Due", answers["due"]),
        ("Bill to", customer),
    ]
    rng.shuffle(header)
    amounts = [(good, f"{price:.2f}") for good, price in prices.items()]
    amounts += [("Subtotal", f"{subtotal:.2f}"), ("Total with tax", answers["total"])]

    picture = Image.new("RGB", (512, 512), "white")
    draw, font, ink = ImageDraw.Draw(picture), ImageFont.load_default(24), rng.choice(_INKS)
    draw.rectangle((0, 0, 512, 72), fill=ink)
    draw.text((28, 18), seller, fill="white", font=ImageFont.load_default(32))
    y = 92
    for block in (header, amounts):
        for label, value in block:
            draw.text((28, y), label, fill=ink, font=font)
            draw.text((484, y), value, fill="black", font=font, anchor="ra")
            y += 37
        draw.line((28, y + 6, 484, y + 6), fill=ink, width=2)
        y += 24
    return picture, answers
