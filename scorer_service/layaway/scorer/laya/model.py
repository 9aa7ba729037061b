"""A loaded Laya: questions in, answers out."""

from collections.abc import Iterable, Iterator, Sequence

from layaway.scorer.laya.answers import Answer, AnswerReader
from layaway.scorer.laya.batch import Batch, Engine
from layaway.scorer.laya.checkpoint import Checkpoint
from layaway.scorer.laya.prompt import Prompt, PromptBuilder
from layaway.scorer.laya.questions import Inquiry

# A pass reads every weight once however short its input, so short prompts gain by sharing one.
# Attention costs the square of a batch's length, and beyond this it takes the gain back.
BATCH_TOKENS = 384


class Laya:
    """`prompts` may be called from any thread, the other methods from one at a time."""

    def __init__(self, name: str, checkpoint: Checkpoint, engine: Engine) -> None:
        self.name = name
        self.engine = engine
        self._config = checkpoint.encoder
        self._builder = PromptBuilder(checkpoint)
        self._reader = AnswerReader(checkpoint)

    def prompts(self, inquiry: Inquiry) -> list[Prompt]:
        return self._builder.build(inquiry)

    def answer(self, prompts: Sequence[Prompt]) -> list[Answer]:
        """Answer these in one forward pass."""
        hidden, logits = self.engine.forward(Batch.pack(prompts, self._config))
        answers = []
        first = 0
        for prompt in prompts:
            end = first + 1 + len(prompt.markers)
            answers.append(self._reader.read(prompt, hidden[first], logits[first + 1 : end]))
            first = end
        return answers

    def ask(self, inquiries: Iterable[Inquiry]) -> Iterator[Answer]:
        """Answer every question in order, in batches of the size that is fastest."""
        batch: list[Prompt] = []
        for inquiry in inquiries:
            for prompt in self.prompts(inquiry):
                if not has_room(batch, prompt):
                    yield from self.answer(batch)
                    batch = []
                batch.append(prompt)
        if batch:
            yield from self.answer(batch)


def has_room(batch: Sequence[Prompt], prompt: Prompt) -> bool:
    """Whether it is faster for the prompt to join this batch than to start another."""
    return not batch or sum(len(other.ids) for other in (*batch, prompt)) <= BATCH_TOKENS
