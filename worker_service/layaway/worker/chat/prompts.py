"""From a conversation or a text to the tokens that the model reads."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from layaway.shared.errors import InvalidArgument, TooLong
from layaway.worker.backends.base import Vocabulary, chat_hints
from layaway.worker.chat.history import HistoryAdapter
from layaway.worker.chat.images import ImageMarkers, PromptTile
from layaway.worker.chat.infill import InfillInput, tokenize_infill
from layaway.worker.chat.messages import Message, Tool, can_continue
from layaway.worker.chat.options import PromptOptions
from layaway.worker.chat.plain_tools import showable_tools
from layaway.worker.chat.prompt_tokenizer import PromptTokenizer
from layaway.worker.chat.special_tokens import random_marker, reveal_vouched
from layaway.worker.chat.template import ChatTemplate, TemplateFailed
from layaway.worker.chat.thinking_switch import ThinkingSwitch

_SAMPLE_CHARACTERS = 1 << 15


@dataclass(frozen=True)
class Prompt:
    text: str
    tokens: list[int]
    continued: bool = False
    """It ends inside the answer of the assistant's last turn."""
    tiles: tuple[PromptTile, ...] = ()


@dataclass(frozen=True)
class _CallerText:
    """All that a caller gives a template."""

    messages: list[Message]
    tools: list[Tool]
    variables: dict[str, Any]


class FarTooLong(TooLong):
    """The count is extrapolated from the prompt's beginning."""

    def __str__(self) -> str:
        return (
            f"the prompt has about {self.tokens} tokens, too many for the context of {self.context}"
        ) + self.advice


class _ProbedTemplate:
    """A template, with what its samples showed about it."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self.history = HistoryAdapter(template)
        self.thinking = ThinkingSwitch(template)


class PromptBuilder:
    """Builds one model's prompts. One that is far longer than `context` is refused early."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        chat_template: str | None,
        defaults: PromptOptions | None = None,
    ) -> None:
        def probe(source: str | None) -> _ProbedTemplate:
            bos, eos = (spelling_of(each, vocabulary) for each in (vocabulary.bos, vocabulary.eos))
            return _ProbedTemplate(ChatTemplate(source, bos_token=bos, eos_token=eos))

        self._vocabulary = vocabulary
        self._defaults = defaults or PromptOptions()
        tool_source = None if chat_template else chat_hints(vocabulary).tool_template
        self._plain = probe(chat_template or vocabulary.chat_template or tool_source)
        self._with_tools = probe(tool_source) if tool_source else self._plain
        self.template = self._with_tools.template
        """The template for conversations with tools. Most models have no other."""
        sources = self._plain.template.source + self.template.source
        self._tokenizer = PromptTokenizer(vocabulary, sources)

    def from_text(self, text: str, context: int | None = None) -> Prompt:
        """Control tokens in the text are parsed."""
        self._refuse_huge(text, context)
        return self._prompt(text, self._vocabulary.tokenize(text, parse_special=True))

    def from_infill(self, given: InfillInput, context: int | None = None) -> Prompt:
        self._refuse_huge(given.text, context)
        return self._prompt(given.text, tokenize_infill(given, self._vocabulary))

    def from_messages(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        add_generation_prompt: bool = True,
        context: int | None = None,
        options: PromptOptions | None = None,
        images: ImageMarkers | None = None,
    ) -> Prompt:
        """Only the template's own special tokens are parsed."""
        options, images = options or PromptOptions(), images or ImageMarkers()
        uses_tools = tools or any(message.tool_calls for message in messages)
        probed = self._with_tools if uses_tools else self._plain
        continued = self._continues(messages, options)
        if continued and not (messages[-1].content or messages[-1].reasoning):
            messages, continued, add_generation_prompt = messages[:-1], False, True
        # The prompt is cut at this, where the template would go on to close the last turn.
        cut = random_marker() if continued else ""
        if continued:
            messages = [*messages[:-1], replace(messages[-1], content=messages[-1].content + cut)]
        switch = probed.thinking
        configured = switch.variables("", self._defaults.template_kwargs)
        requested = switch.variables(options.reasoning_effort, options.template_kwargs)
        messages = probed.history.adapt(switch.mark(messages, configured | requested))

        def render(given: _CallerText) -> str:
            opening = add_generation_prompt and not continued
            variables = configured | given.variables
            text = probed.template.render(
                given.messages, given.tools, opening, variables, options.time
            )
            return reveal_vouched(_before(cut, text) if continued else text)

        given = _CallerText(messages, list(tools), requested)
        try:
            prompt = self._tokenize(given, render, context, images)
        except TemplateFailed:
            plainer = replace(given, tools=showable_tools(probed.template, tools))
            prompt = self._tokenize(plainer, render, context, images)
        return replace(prompt, continued=continued, tiles=images.tiles_in(prompt.tokens))

    def _continues(self, messages: Sequence[Message], options: PromptOptions) -> bool:
        possible = can_continue(messages)
        if options.continue_final_message is None:
            return possible and bool(self._defaults.continue_final_message)
        if options.continue_final_message and not possible:
            raise InvalidArgument(
                "continue_final_message needs the last message to be the assistant's, "
                "with no tool calls"
            )
        return options.continue_final_message

    def _tokenize(
        self,
        given: _CallerText,
        render: Callable[[_CallerText], str],
        context: int | None,
        images: ImageMarkers,
    ) -> Prompt:
        """Renders the caller's text as it is and escaped. If they agree, none of it was special."""
        text = None
        # gpt-oss refuses a turn that spells its markers. The escaped one is rendered regardless.
        with suppress(InvalidArgument):
            text = render(given)
        self._refuse_huge(text or "", context)
        escaper = self._tokenizer.escaper()
        safe = _CallerText(
            escaper.messages(given.messages),
            escaper.tools(given.tools),
            escaper.variables(given.variables),
        )
        escaped = text if text is not None and safe == given else render(safe)
        find = self._tokenizer.special.find
        if text is not None and find(text) == find(escaped):
            tokens = images.tokenize(text, partial(self._vocabulary.tokenize, parse_special=True))
        else:
            self._refuse_huge(text := escaper.remove(escaped), context)
            tokens = images.tokenize(escaped, partial(self._tokenizer.tokenize, escaper=escaper))
        return self._prompt(images.remove(text), tokens)

    def _prompt(self, text: str, tokens: list[int]) -> Prompt:
        bos = self._vocabulary.bos
        if self._vocabulary.adds_bos and bos is not None and tokens[:1] != [bos]:
            tokens = [bos, *tokens]
        return Prompt(text, tokens)

    def _refuse_huge(self, text: str, context: int | None) -> None:
        """Tokenizing megabytes takes seconds, so count a long text in slices and stop early."""
        if context is None or len(text) < max(8 * context, 4 * _SAMPLE_CHARACTERS):
            return
        count = 0
        for end in range(_SAMPLE_CHARACTERS, len(text), _SAMPLE_CHARACTERS):
            sample = text[end - _SAMPLE_CHARACTERS : end]
            count += len(self._vocabulary.tokenize(sample, parse_special=True))
            if count > 2 * context:  # The margin covers the tokens that cutting adds.
                raise FarTooLong(count * len(text) // end, context)


def spelling_of(token: int | None, vocabulary: Vocabulary) -> str:
    return "" if token is None else vocabulary.piece(token).decode(errors="replace")


def _before(cut: str, text: str) -> str:
    if cut not in text:
        raise InvalidArgument("the chat template leaves out the message that is to be continued")
    return text.partition(cut)[0]
