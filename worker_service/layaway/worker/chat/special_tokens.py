"""Special-token escaping: a special token's text in a caller's message stays plain text.

The conversation is rendered a second time, with a random marker inside each such text. The control
tokens that are still whole in that rendering were written by the template.
"""

import re
import secrets
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from layaway.shared.errors import InvalidArgument
from layaway.worker.chat.json_text import dump_json, parse_json
from layaway.worker.chat.messages import Message, Role, Tool, ToolCall

_BRACKETS = "<[|\N{FULLWIDTH VERTICAL LINE}/]>"


def random_marker() -> str:
    """Text that no caller can guess. It is all digits, which templates' filters leave alone."""
    return f"{secrets.randbelow(10**30):030}"


_VOUCHER = random_marker()


def vouch(token_text: str) -> str:
    """Hides a special token that the worker itself writes into a message from the escaper."""
    return token_text[0] + _VOUCHER + token_text[1:]


def reveal_vouched(prompt: str) -> str:
    return prompt.replace(_VOUCHER, "")


class SpecialTokenMatcher:
    """Finds the text of special tokens in a string."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._tokens = {spelling: token for spelling, token in tokens.items() if spelling}
        spellings = _any_of(self._tokens) if self._tokens else "(?!)"
        self._pattern = re.compile(f"({spellings})")
        self._first_character = re.compile(f"(?={spellings}).", re.DOTALL)
        cuts = [(word, at) for word in self._tokens for at in range(1, len(word))]
        self._heads = {word[:at] for word, at in cuts}
        self._tails = {word[at:] for word, at in cuts}
        self._names = {word.strip(_BRACKETS) for word in self._tokens}
        self._lengths = range(1, max(map(len, self._tokens), default=0))

    def split(self, text: str) -> Iterator[str | int]:
        """Yields the id of each special token in the text, and the strings between them."""
        for place, part in enumerate(self._pattern.split(text)):
            if part:
                yield self._tokens[part] if place % 2 else part

    def find(self, text: str) -> list[str]:
        return self._pattern.findall(text)

    def starts(self, text: str) -> list[int]:
        """Where each special token's text begins, even where two overlap."""
        return [match.start() for match in self._first_character.finditer(text)]

    def insert(self, marker: str, text: str) -> str:
        """Puts the marker inside every special token's text, even where two overlap."""
        if not self._pattern.search(text):
            return text
        return self._first_character.sub(lambda match: match[0] + marker, text)

    def could_begin(self, text: str) -> bool:
        """Whether the text ends with the start of a special token."""
        return any(text[-length:] in self._heads for length in self._lengths)

    def could_end(self, text: str) -> bool:
        return any(text[:length] in self._tails for length in self._lengths)

    def has_name(self, value: Any) -> bool:
        """Whether the value is a special token's text without its brackets."""
        return isinstance(value, str) and value.strip(_BRACKETS) in self._names

    def could_be_within(self, text: str) -> bool:
        return any(text in spelling for spelling in self._tokens)


class SpecialTokenEscaper:
    """Escapes one conversation."""

    def __init__(self, special: SpecialTokenMatcher, in_answers: SpecialTokenMatcher) -> None:
        """`in_answers` has the tokens to escape in the content of the assistant's turns."""
        self._special = special
        self._in_answers = in_answers
        self._marker = random_marker()

    def messages(self, messages: Sequence[Message]) -> list[Message]:
        return [
            Message(
                role=message.role,
                content=self._content(message),
                tool_calls=tuple(map(self._call, message.tool_calls)),
                tool_call_id=self._text(message.tool_call_id),
                name=self._name(message.name),
                reasoning=self._text(message.reasoning),
            )
            for message in messages
        ]

    def tools(self, tools: Sequence[Tool]) -> list[Tool]:
        return [
            replace(
                tool,
                name=self._name(tool.name),
                description=self._text(tool.description),
                parameters=self._json(tool.parameters),
            )
            for tool in tools
        ]

    def variables(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """A word such as "all" is left alone, unless brackets would make it a special token."""
        return {
            name: self._name(value) if self._special.has_name(value) else self._json(value)
            for name, value in variables.items()
        }

    def remove(self, text: str) -> str:
        return text.replace(self._marker, "")

    def _content(self, message: Message) -> str:
        return self._text(
            message.content, self._in_answers if message.role is Role.ASSISTANT else None
        )

    def _call(self, call: ToolCall) -> ToolCall:
        try:
            # Escapes such as \u003c hide a special token until the arguments are parsed.
            parsed = parse_json("arguments", call.arguments)
        except InvalidArgument:
            arguments = self._text(call.arguments)
        else:
            escaped = self._json(parsed)
            arguments = call.arguments if escaped == parsed else dump_json(escaped)
        return replace(
            call, id=self._text(call.id), name=self._name(call.name), arguments=arguments
        )

    def _json(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._text(key): self._json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._json(item) for item in value]
        return self._text(value) if isinstance(value, str) else value

    def _name(self, name: str) -> str:
        """A template may put a name between brackets, which could complete a special token."""
        if name and self._special.could_be_within(name):
            return self._marker + self._text(name)
        return self._text(name)

    def _text(self, text: str, special: SpecialTokenMatcher | None = None) -> str:
        special = special or self._special
        # Templates trim and join fields, so half a special token at either edge is escaped too.
        core = text.strip()
        if not core:
            return text
        escaped = special.insert(self._marker, core)
        if special.could_end(core):
            escaped = self._marker + escaped
        if special.could_begin(core):
            escaped += self._marker
        return text if escaped == core else text.replace(core, escaped, 1)


def _any_of(words: Collection[str]) -> str:
    """A pattern for the longest of the words, shaped as a trie: there may be thousands."""
    if len(words) == 1:
        return re.escape(next(iter(words)))
    branches = defaultdict(list)
    for word in filter(None, words):
        branches[word[0]].append(word[1:])
    choices = "|".join(re.escape(first) + _any_of(rests) for first, rests in branches.items())
    return f"(?:{choices})" + ("?" if "" in words else "")
