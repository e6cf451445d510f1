"""A tokenizer trained on the spot, on the words of the drawn invoices."""

import random
import string
from collections.abc import Sequence
from functools import cache
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from vlmexp.data.invoices import QUESTIONS, draw_invoice


def make_tokenizer(
    special: Sequence[str], bos: str | None = None, metaspace: bool = False, **named_tokens: Any
) -> PreTrainedTokenizerFast:
    """Byte-level, or with `metaspace` in the manner of SentencePiece. It adds `bos` to every text."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    spaces: pre_tokenizers.PreTokenizer
    if metaspace:
        spaces = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder, alphabet = decoders.Metaspace(prepend_scheme="first"), list(string.printable)
    else:
        spaces = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([spaces, pre_tokenizers.Digits(individual_digits=True)])
    trainer = trainers.BpeTrainer(
        vocab_size=480, special_tokens=["<unk>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(_corpus(), trainer)
    tokenizer.add_special_tokens([*([bos] if bos else []), *special])
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
        )
        named_tokens["bos_token"] = bos
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="<unk>", **named_tokens)


@cache
def _corpus() -> list[str]:
    rng = random.Random(0)
    invoices = [draw_invoice(rng)[1] for _ in range(20)]
    return [f"User: {QUESTIONS[field]}\nAssistant: {answer}" for one in invoices for field, answer in one.items()]
