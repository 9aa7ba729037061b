"""A backend that does as it is told: for exact tokens, set speeds and faults.

`scripted(**options)` is a model's table of settings. Its vocabulary is ToyVocabulary: bytes, a few
words, and ChatML. What it writes depends only on the sequence, as a real model's does:

- After a prompt with `say(TEXT)` in it, TEXT and then its end token. TEXT can't contain `)`;
  `say{{TEXT}}` can.
- With the option `logits` ({"a": 1.0, ...}), that distribution at every position.
- Otherwise, letters that are a hash of every token so far, without end. A wrong cache shows.

`die(N)`, `hang(N)` or `fail(N)` in a prompt makes the process exit, the step never return, or the
backend raise, once the reply has N bytes. With the option `once` (a path), only the first does.
While the file of the option `fault_file` holds one of those words, every step does it.

It asserts the limits of its geometry, which llama.cpp would abort on.
"""

import os
import re
import threading
import time
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from layaway.shared.errors import FailedPrecondition, LayawayError
from layaway.worker.backends.base import Capability, Facts, Geometry, InfillTokens
from tests.support.holds import obey_holds
from tests.support.vocabulary import WORDS, ToyVocabulary

_ORDER = re.compile(rb"say\(([^)]*)\)|say\{\{(.*?)\}\}(?!\})|(die|hang|fail)\((\d+)\)", re.DOTALL)
_OPENING = re.compile(rb"<\|im_start\|>assistant\n|<MID>")
_LIKELY = 50.0


def scripted(source="scripted", ctx=2048, slots=None, settings=None, **options):
    """Models of one `source` have the same fingerprint. `settings` are further model settings."""
    table = {"source": source, "backend": f"{__name__}:ScriptedBackend", "ctx": ctx}
    return table | ({"slots": slots} if slots else {}) | (settings or {}) | {"options": options}


@dataclass
class Options:
    step_seconds: float = 0
    token_seconds: float = 0
    """A step takes step_seconds, and this for each of its tokens."""
    load_seconds: float = 0
    load_gate: str = ""
    """Activation waits until this file exists."""
    step_gate: str = ""
    """So does each step."""
    weight_bytes: int = 1 << 20
    token_bytes: int = 4
    """The size of saved state, and of the KV cache, for each token."""
    lacks: list = field(default_factory=list)
    """Names of capabilities."""
    recurrent: bool = False
    window: int = 0
    """A sequence can go back no further than this from the longest that it has been."""
    checkpoint_bytes: int = 0
    """With this, a recurrent or windowed model has checkpoints."""
    first_cells: int = 0
    """With this, the pool starts at that size and can be resized."""
    device_cells: int = 0
    """The device refuses a larger pool."""
    has_template: bool = True
    infills: bool = False
    """It has the infill tokens <PRE>, <SUF> and <MID>. What it says counts from the last."""
    refuses_device: str = ""
    """Activation fails for this reason."""
    load_fault: str = ""
    """`die` or `hang`, during activation."""
    shape: str = ""
    burns: bool = False
    """A step computes for its time instead of sleeping."""
    refuses_load: str = ""
    logits: dict = field(default_factory=dict)
    words: tuple = WORDS
    once: str = ""
    fault_file: str = ""
    journal: str = ""
    """A file that gets a line `SOURCE load|activate|deactivate|unload` for each transition."""


def _wait_for(gate):
    while gate and not Path(gate).exists():
        time.sleep(0.01)


class ScriptedBackend:
    def __init__(self, settings, device=None):
        obey_holds()
        self.settings = settings
        self.options = Options(**settings.options)
        marks = ("<PRE>", "<SUF>", "<MID>") if self.options.infills else ()
        self.vocabulary = ToyVocabulary(self.options.words, marks)
        if marks:
            self.vocabulary.infill = InfillTokens(*(self.vocabulary[mark] for mark in marks))
        if not self.options.has_template:
            self.vocabulary.chat_template = None
        self.loaded = False

    def inspect(self):
        options = self.options
        lacks = [*options.lacks] if options.recurrent else [*options.lacks, "hidden_state"]
        if options.recurrent and not options.checkpoint_bytes:
            lacks.append("speculation")
        return Facts(
            format="script",
            architecture="scripted",
            parameters=0,
            quantization="none",
            context=self.settings.ctx,
            slots=self.settings.slots or 4,
            weight_bytes=options.weight_bytes,
            kv_token_bytes=options.token_bytes,
            shape=options.shape,
            fingerprint=self.settings.source,
            source_fingerprint=self.settings.source,
            capabilities=frozenset(each for each in Capability if each.name.lower() not in lacks),
            least_cells=options.first_cells,
        )

    def load(self):
        if self.options.refuses_load:
            raise FailedPrecondition(self.options.refuses_load)
        if not self.loaded:
            self.note("load")
        self.loaded = True
        return self.vocabulary

    def activate(self, memory):
        time.sleep(self.options.load_seconds)
        _wait_for(self.options.load_gate)
        ScriptedContext._strike(self.options.load_fault)
        if self.options.refuses_device:
            raise FailedPrecondition(self.options.refuses_device)
        self.note("activate")
        facts, first_cells = self.inspect(), self.options.first_cells
        cells = self.settings.kv_tokens or facts.context * facts.slots
        geometry = Geometry(
            cells=first_cells or cells,
            sequences=2 * (facts.slots + 1),
            batch=max(self.settings.batch, facts.slots),
            outputs=max(min(128, self.settings.batch), facts.slots),
            state_format="scripted",
            device_bytes=facts.required_bytes,
            checkpoint_bytes=self.options.checkpoint_bytes,
            most_cells=cells if first_cells else 0,
            cell_bytes=facts.kv_token_bytes,
        )
        return ScriptedContext(self, geometry)

    def unload(self):
        self.note("unload")
        self.loaded = False

    def note(self, event):
        if self.options.journal:
            with Path(self.options.journal).open("a") as journal:
                print(self.settings.source, event, file=journal)


@dataclass(eq=False, slots=True)
class Cell:
    """A token in the cache. Sequences that share a prefix hold the same objects."""

    token: int
    digest: int
    end: int
    """The length in bytes of the sequence's text, up to here."""
    holders: int = 1


class ScriptedContext:
    def __init__(self, backend, geometry):
        self.geometry = geometry
        self.sequences = [[] for _ in range(geometry.sequences)]
        self.used = 0
        self._texts = [bytearray() for _ in range(geometry.sequences)]
        self._shortest = [0] * geometry.sequences
        self._backend = backend
        self._options = backend.options
        self._vocabulary = backend.vocabulary

    def decode(self, chunks):
        count = sum(len(chunk.tokens) for chunk in chunks)
        assert 0 < count <= self.geometry.batch
        assert sum(chunk.outputs for chunk in chunks) <= self.geometry.outputs
        assert len({chunk.sequence for chunk in chunks}) == len(chunks)
        _wait_for(self._options.step_gate)
        if self._options.fault_file and (file := Path(self._options.fault_file)).exists():
            self._strike(file.read_text().strip())
        if seconds := self._options.step_seconds + count * self._options.token_seconds:
            ends = time.monotonic() + seconds
            while self._options.burns and time.monotonic() < ends:
                zlib.crc32(bytes(1 << 20))
            time.sleep(max(0, ends - time.monotonic()))
        rows = []
        for chunk in chunks:
            assert chunk.start == len(self.sequences[chunk.sequence])
            assert chunk.start + len(chunk.tokens) <= self._backend.settings.ctx
            for index, token in enumerate(chunk.tokens):
                self._append(chunk.sequence, token)
                if index >= len(chunk.tokens) - chunk.outputs:
                    rows.append(self._logits(chunk.sequence))
        return np.array(rows, np.float32).reshape(len(rows), self._vocabulary.size)

    def embed(self, chunk):
        return self.decode([chunk])

    def trim(self, sequence, length):
        assert length <= len(self.sequences[sequence])
        if 0 < length < self._shortest[sequence]:
            return False
        self._cut(sequence, length)
        return True

    def copy(self, source, target, length):
        if length < self._shortest[source]:
            return False
        self._share(source, target, length)
        self._shortest[target] = self._shortest[source]
        return True

    def shortest_prefix(self, sequence):
        return self._shortest[sequence]

    def checkpoint(self, sequence):
        digest = self.sequences[sequence][-1].digest
        return bytearray(digest.to_bytes(4).ljust(self._options.checkpoint_bytes, b"\0"))

    def branch(self, source, target, checkpoint, length):
        assert bytes(checkpoint[:4]) == self.sequences[source][length - 1].digest.to_bytes(4)
        if source == target:
            self._cut(target, length)
        else:
            self._share(source, target, length)
        self._shortest[target] = length
        return True

    def resize(self, cells):
        before = self.geometry
        assert self.used <= cells <= before.most_cells
        if 0 < self._options.device_cells < cells:
            return False
        added = (cells - before.cells) * before.cell_bytes
        self.geometry = replace(before, cells=cells, device_bytes=before.device_bytes + added)
        return True

    def save(self, sequence):
        tokens = np.array([cell.token for cell in self.sequences[sequence]], "<i4")
        return tokens.tobytes().ljust(len(tokens) * self._options.token_bytes, b"\0")

    def restore(self, sequence, payload, length):
        assert not self.sequences[sequence]
        for token in np.frombuffer(payload, "<i4", length).tolist():
            self._append(sequence, token)
        return True

    def verify(self):
        pass

    def close(self):
        self._backend.note("deactivate")

    def _cut(self, sequence, length):
        cells = self.sequences[sequence]
        for cell in cells[length:]:
            cell.holders -= 1
            self.used -= not cell.holders
        del cells[length:]
        del self._texts[sequence][cells[-1].end if cells else 0 :]
        self._shortest[sequence] = min(self._shortest[sequence], length)

    def _share(self, source, target, length):
        assert not self.sequences[target]
        assert 0 < length <= len(self.sequences[source])
        cells = self.sequences[target] = self.sequences[source][:length]
        self._texts[target] = self._texts[source][: cells[-1].end]
        for cell in cells:
            cell.holders += 1

    def _append(self, sequence, token):
        cells, text = self.sequences[sequence], self._texts[sequence]
        text += self._vocabulary.piece(token)
        digest = zlib.crc32(token.to_bytes(4), cells[-1].digest if cells else 0)
        cells.append(Cell(token, digest, len(text)))
        if self._options.recurrent or self._options.window:
            reach = len(cells) - self._options.window
            self._shortest[sequence] = max(self._shortest[sequence], reach)
        self.used += 1
        assert self.used <= self.geometry.cells

    def _logits(self, sequence):
        vocabulary, text = self._vocabulary, self._texts[sequence]
        row = np.zeros(vocabulary.size, np.float32)
        orders = list(_ORDER.finditer(text)) if b"(" in text or b"{{" in text else []
        speech = None
        if orders:
            written = len(text) - (_OPENING.search(text, orders[-1].end()) or orders[-1]).end()
            for order in orders:
                if order[3] is None:
                    speech = order[1] if order[2] is None else order[2]
                elif written == int(order[4]) and self._first_time():
                    self._strike(order[3].decode())
        if speech is not None:
            rest = bytes(speech[written : written + 16])
            words = [word for word in self._options.words if rest.startswith(word.encode())]
            token = (
                vocabulary[max(words, key=len)] if words else rest[0] if rest else vocabulary.eos
            )
            row[token] = _LIKELY
        elif self._options.logits:
            row[:] = -np.inf
            for spelling, logit in self._options.logits.items():
                row[vocabulary[spelling]] = logit
        else:
            row[ord("a") + self.sequences[sequence][-1].digest % 26] = _LIKELY
        return row

    def _first_time(self):
        try:
            if self._options.once:
                Path(self._options.once).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    @staticmethod
    def _strike(fault):
        if fault == "die":
            os._exit(70)
        if fault == "hang":
            threading.Event().wait()
        if fault == "fail":
            raise LayawayError("the script says to fail")
