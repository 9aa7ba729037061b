"""Prepares one model's replies. This slow work is done off the device's thread."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from hashlib import blake2b

from layaway.shared.errors import InvalidArgument, LayawayError, TooLong, Unimplemented
from layaway.shared.limits import check_size
from layaway.worker.backends.base import Vocabulary, chat_hints
from layaway.worker.backends.vision import ImageEncoder
from layaway.worker.chat.detokenizer import Detokenizer
from layaway.worker.chat.formats.description import ChatFormat
from layaway.worker.chat.formats.detection import describe, detect_format
from layaway.worker.chat.formats.known import THINK
from layaway.worker.chat.formats.patterns import MARKER
from layaway.worker.chat.images import ImageMarkers
from layaway.worker.chat.layout import Layout, find_start
from layaway.worker.chat.messages import Message, Tool
from layaway.worker.chat.options import PromptOptions
from layaway.worker.chat.output_parser import Delta, OutputParser
from layaway.worker.chat.prompt_format import SAMPLES, prompt_format
from layaway.worker.chat.prompts import Prompt, PromptBuilder
from layaway.worker.chat.reply_grammar import reply_grammars
from layaway.worker.chat.tools.inlining import inline_tools
from layaway.worker.grammar.compiler import GrammarCompiler
from layaway.worker.grammar.guide import GrammarGuide
from layaway.worker.reply.reasoning import ReasoningBudget
from layaway.worker.reply.reply import RunningReply
from layaway.worker.reply.request import ReplyRequest
from layaway.worker.reply.schemas import with_enforceable_schemas
from layaway.worker.sampling.dry import DryPenalty
from layaway.worker.sampling.entropy import EntropyController, ThinkTags
from layaway.worker.sampling.params import SamplingParams
from layaway.worker.sampling.sampler import Sampler
from layaway.worker.tokens import check_tokens


class ReplyFactory:
    """Any thread may call it. `chat_template` replaces the vocabulary's own."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        chat_template: str | None = None,
        defaults: PromptOptions | None = None,
    ) -> None:
        self._vocabulary = vocabulary
        self._prompts = PromptBuilder(vocabulary, chat_template, defaults)
        self._recommended = chat_hints(vocabulary).sampling
        self.format = detect_format(self._prompts.template, vocabulary)
        self.format_name = describe(self.format) if self._prompts.template.source else ""
        self._detokenizer = Detokenizer(vocabulary, _tags(self.format, vocabulary))
        self._grammars = GrammarCompiler(self._detokenizer)
        tags, thought = self._detokenizer.tags, self.format.thought
        self._think_tags: ThinkTags | None = None
        if thought.opening in tags and thought.closing in tags:
            self._think_tags = ThinkTags(tags[thought.opening], tags[thought.closing])
        self.prompt_format = self._prompt_format()

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        add_generation_prompt: bool = True,
        context: int | None = None,
        options: PromptOptions | None = None,
        encoder: ImageEncoder | None = None,
    ) -> Prompt:
        """With a `context`, a prompt far beyond it is refused before it is tokenized."""
        images = ImageMarkers(encoder)
        messages, tools = inline_tools(self.format, images.insert(messages), tools)
        return self._prompts.from_messages(
            messages, tools, add_generation_prompt, context, options, images
        )

    def tokenize_prompt(self, text: str, context: int) -> list[int]:
        """The tokens that a reply to this `prompt` would begin from."""
        return self._prompts.from_text(text, context).tokens

    def open(
        self, request: ReplyRequest, context: int, encoder: ImageEncoder | None = None
    ) -> RunningReply:
        """Raises `TooLong` unless the context has room for the prompt and some of the reply."""
        prompt = self._prompt(request, context, encoder)
        limit = self._limit(request, len(prompt.tokens), context)
        check_tokens("resume_ids", request.resume_ids, self._vocabulary.size)
        check_tokens("stop_token_ids", request.stop_token_ids, self._vocabulary.size)
        params = request.sampling.with_defaults(self._recommended, request.sampling_set)
        request = replace(with_enforceable_schemas(request, self.format.calls), sampling=params)
        layout = self._layout(request, prompt)
        guide = self._guide(layout, params)
        make_id = partial(_call_id, params.seed, prompt.text)
        parser = OutputParser(layout, request.stop, make_id, guide.allows if guide else None)
        return RunningReply(
            request,
            prompt.tokens,
            limit,
            detokenizer=self._detokenizer,
            sampler=self._sampler(params, prompt, guide),
            guide=guide,
            parser=parser,
            reasoning=ReasoningBudget(request.reasoning_budget, parser, layout, self._detokenizer),
            grammar=layout.source,
            tiles=prompt.tiles,
        )

    def check_replay(self, request: ReplyRequest, text: str, context: int) -> None:
        """Raises Unimplemented unless another server's `resume_ids` release just `text` here."""
        with suppress(InvalidArgument):
            trial = self.open(request, context)
            if not trial.needs_logits:
                for _ in request.resume_ids:
                    trial.advance(None)
                if trial.whole() == Delta(text):
                    return
        raise Unimplemented("resume_ids don't release resume_text on this worker")

    def _prompt_format(self) -> str:
        """Empty if the template doesn't take the samples."""
        with suppress(LayawayError):
            return prompt_format(self.render(each).tokens for each in SAMPLES)
        return ""

    def _prompt(self, request: ReplyRequest, context: int, encoder: ImageEncoder | None) -> Prompt:
        if request.messages:
            tools = request.tools.offered if request.tools else ()
            options = request.prompt_options
            prompt = self.render(request.messages, tools, True, context, options, encoder)
        elif request.prompt:
            prompt = self._prompts.from_text(request.prompt, context)
        elif len(request.token_ids) > context:
            raise TooLong(len(request.token_ids) + len(request.resume_ids), context)
        elif request.infill:
            prompt = self._prompts.from_infill(request.infill, context)
        else:
            check_tokens("token_ids", request.token_ids, self._vocabulary.size)
            prompt = Prompt("", list(request.token_ids))
        if not prompt.tokens:
            raise InvalidArgument("the prompt has no tokens")
        return prompt

    @staticmethod
    def _limit(request: ReplyRequest, prompt_tokens: int, context: int) -> int:
        room, replayed = context - prompt_tokens, len(request.resume_ids)
        if request.max_tokens is not None:
            check_size("resume_ids", replayed, request.max_tokens, "tokens")
        if room < max(1, replayed):
            raise TooLong(prompt_tokens + replayed, context)
        return room if request.max_tokens is None else min(room, request.max_tokens)

    def _layout(self, request: ReplyRequest, prompt: Prompt) -> Layout:
        if not request.messages:
            return Layout(constraint=request.constraint)
        form, last = self.format, request.messages[-1]
        start = find_start(form, prompt.text, last.content if prompt.continued else None)
        # As ordinary text, <think> may just be something that the answer talks about.
        is_text = form.thought.opening == THINK.opening and self._think_tags is None
        anywhere = not (is_text or form.thought.keeps_opening)
        return Layout(form, start, anywhere, request.constraint, request.tools)

    def _sampler(
        self, params: SamplingParams, prompt: Prompt, guide: GrammarGuide | None
    ) -> Sampler:
        vocabulary, controller = self._vocabulary, None
        tokens = [token for token in prompt.tokens if token >= 0] if prompt.tiles else prompt.tokens
        if params.entropy_control:
            controller = EntropyController.start(self._think_tags, tokens)
        dry = DryPenalty(params, tokens, vocabulary.piece) if params.uses_dry else None
        size, end_tokens = vocabulary.size, vocabulary.end_tokens
        return Sampler(params, size, end_tokens, guide=guide, controller=controller, dry=dry)

    def _guide(self, layout: Layout, params: SamplingParams) -> GrammarGuide | None:
        if not (grammars := reply_grammars(layout)):
            return None
        sources = {"the constraint": layout.constraint, "a tool's schema": layout.tools}
        field = " or ".join(name for name, present in sources.items() if present)
        # Don't force fixed text if the request may forbid the tokens that would be forced.
        forcing = not (params.allowed_token_ids or params.banned)
        usual = reply_grammars(layout, exact=True) if layout.tools else None
        return self._grammars.start(field, grammars, forcing, usual, layout.unmarked_tools)


def _tags(form: ChatFormat, vocabulary: Vocabulary) -> set[str]:
    """The format's markers, and the control tokens within them. The parser has to see these."""
    texts = form.texts()
    tokens = {token for text in texts for token in vocabulary.tokenize(text, parse_special=True)}
    controls = (vocabulary.piece(token) for token in tokens & vocabulary.control_tokens)
    markers = (marker for text in texts for marker in MARKER.findall(text))
    return {*markers, *(piece.decode(errors="replace") for piece in controls)}


def _call_id(seed: int, prompt: str, index: int) -> str:
    """The same on every worker, and different in each turn of a conversation with one seed."""
    return "call_" + blake2b(f"{seed} {index} {prompt}".encode(), digest_size=12).hexdigest()
