"""Conversations that need no data file, for checking a model."""

import random

from vlmexp.conversation import Conversation, Message
from vlmexp.data.invoices import draw_invoice
from vlmexp.images import ImageRef


def probe_conversations() -> list[Conversation]:
    """One with an image and one without."""
    picture, fields = draw_invoice(random.Random(0))
    image = ImageRef.of(picture.crop((0, 0, 512, 320)))
    answer = Message("assistant", ("{customer} owes {total} on {number}, due on {due}.".format(**fields),))
    questions = [(image, "What does this invoice say?"), ("Make up a reminder to pay.",)]
    return [Conversation((Message("user", question), answer), origin="the built-in probe") for question in questions]


def filler_conversation() -> Conversation:
    """The least that a rank with nothing to do can run."""
    return Conversation((Message("user", ("?",)), Message("assistant", ("!",))), origin="the built-in filler")
