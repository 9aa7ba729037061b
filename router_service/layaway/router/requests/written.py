"""Keeps what has been relayed of a reply, so that the next worker can be asked for the rest."""

from layaway.router.scheduling.resumption import Resumability, Way
from layaway.router.scheduling.view import Replica
from layaway.shared.matching import capabilities_needed
from layaway.v1 import generation_pb2 as pb

_NO_ANSWER_YET = "it had not begun its answer"


class WrittenReply:
    """It changes `message`, which at any moment asks for just what the caller has yet to get."""

    def __init__(self, message: pb.GenerateRequest) -> None:
        self._message = message
        self._obstacle = _obstacle_to_text(message)
        self.resumability = Resumability(
            only_text="grammar" not in capabilities_needed(message), is_chat=bool(message.messages)
        )
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._tokens = 0
        self._in_prompt = pb.Result()
        """The earlier part of the reply, which `message` now has in its prompt."""
        self._hides_ids = False

    def add(self, token: pb.Token, writer: Replica) -> int:
        """Returns its count of tokens. Without ids, an event is taken for one.

        Ids that the caller couldn't send back as `resume_ids` are removed from it.
        """
        state, count = self.resumability, len(token.ids) or int(writer.upstream)
        self._message.resume_ids.extend(token.ids)
        self._tokens += count
        if token.text:
            self._text.append(token.text)
        if token.reasoning:
            self._reasoning.append(token.reasoning)
        if token.tool_calls:
            self._obstacle = "it had begun a tool call"
        state.writer = writer
        state.has_ids &= len(token.ids) == count
        state.only_text &= not token.reasoning
        begun = self._text or self._in_prompt.text
        state.not_continuable = self._obstacle or ("" if begun else _NO_ANSWER_YET)
        self._hides_ids |= writer.upstream
        if self._hides_ids:
            token.ClearField("ids")
        return count

    def prepare(self, replica: Replica) -> Way | None:
        """Readies the message for this replica."""
        way = self.resumability.way_on(replica)
        self._message.ClearField("resume_text")
        if way is Way.IDS:
            self._message.resume_text = "".join(self._text)
        elif way is Way.TEXT:
            self._move_into_prompt()
        return way

    def complete(self, result: pb.Result) -> None:
        """Makes the last worker's result that of the whole reply."""
        if self._hides_ids:
            result.ClearField("ids")
        if earlier := self._in_prompt.usage.completion_tokens:
            result.text = self._in_prompt.text + result.text
            result.reasoning = self._in_prompt.reasoning + result.reasoning
            usage = result.usage
            usage.completion_tokens += earlier
            usage.prompt_tokens = max(0, usage.prompt_tokens - earlier)
            usage.reused_tokens = min(usage.reused_tokens, usage.prompt_tokens)

    def _move_into_prompt(self) -> None:
        message, params, state = self._message, self._message.params, self.resumability
        text, reasoning = "".join(self._text), "".join(self._reasoning)
        if message.messages:
            if not message.continue_final_message:
                message.messages.add(role="assistant")
                message.continue_final_message = True
            message.messages[-1].content += text
            message.messages[-1].reasoning += reasoning
        else:
            message.prompt += text
        message.ClearField("resume_ids")
        if params.max_tokens > 0:
            params.max_tokens = max(0, params.max_tokens - self._tokens)
        if params.min_tokens:
            params.min_tokens = max(0, params.min_tokens - self._tokens)
        self._in_prompt.text += text
        self._in_prompt.reasoning += reasoning
        self._in_prompt.usage.completion_tokens += self._tokens
        self._text, self._reasoning, self._tokens = [], [], 0
        state.writer, state.has_ids = None, True
        state.continued = self._hides_ids = True


def _obstacle_to_text(message: pb.GenerateRequest) -> str:
    """Why no reply to this request can go on from its text."""
    choice = message.tool_choice
    if message.constraint.WhichOneof("kind") or choice.name or choice.mode == pb.TOOL_MODE_REQUIRED:
        return "it is held to a grammar"
    if message.resume_ids or not (message.messages or message.prompt):
        return "its prompt isn't text"
    may_continue = message.messages and message.messages[-1].role == "assistant"
    if may_continue and not message.continue_final_message:
        return "it follows another message of the assistant's"
    return ""
