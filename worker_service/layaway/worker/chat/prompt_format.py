"""Tells whether two servers turn conversations into the same token ids.

An upstream's files can't be read. So each side renders the same samples, and the ids are compared.
"""

import json
from collections.abc import Iterable, Sequence

from xxhash import xxh3_64_hexdigest

from layaway.worker.chat.messages import Message, Role

_TURNS = (
    Message(Role.USER, "Añade 12345 + 6.78,\n\n\tdef f(x):  return x  # Привет, 你好 🙂"),
    Message(Role.ASSISTANT, "It's 12,351.78."),
    Message(Role.USER, "Why?"),
)
SAMPLES = (_TURNS, (Message(Role.SYSTEM, "Be brief."), *_TURNS))


def prompt_format(ids_of_samples: Iterable[Sequence[int]]) -> str:
    return xxh3_64_hexdigest(json.dumps([list(ids) for ids in ids_of_samples]).encode())
