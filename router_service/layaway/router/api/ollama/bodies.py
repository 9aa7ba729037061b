"""The bodies of /api/chat and /api/generate, and their translation to gRPC's."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from layaway.router.api.http.bodies import Body, Count, Int32, Texts, json_text
from layaway.router.api.http.errors import BadRequest
from layaway.router.api.shapes.messages import (
    ChatTool,
    ImageData,
    Tools,
    check_parts,
    ends_with_prefill,
)
from layaway.router.api.shapes.options import SamplingBody, stop_strings
from layaway.shared import limits
from layaway.shared.templates import ReasoningEffort
from layaway.v1 import generation_pb2 as pb

Images = Annotated[list[ImageData], Field(max_length=limits.MAX_IMAGES, fail_fast=True)]


class OllamaOptions(SamplingBody):
    """Those that size or place a model, such as `num_ctx`, are passed over: models are shared."""

    unsupported = {"typical_p": (1,)}

    num_predict: Int32 | None = None
    seed: int = Field(-1, ge=-(1 << 63), lt=1 << 64)
    stop: str | Texts = []

    def to_params(self) -> pb.Params:
        params = pb.Params(**self.model_dump(exclude={"num_predict", "seed", "stop"}))
        if self.num_predict is not None:
            params.max_tokens = self.num_predict if self.num_predict > 0 else -1
        if self.seed >= 0:
            params.seed = self.seed
        params.stop.extend(stop_strings("options.stop", self.stop))
        return params


class OllamaBody(Body):
    """What both routes take."""

    model: str = ""
    stream: bool = True
    options: OllamaOptions = OllamaOptions()
    format: Literal["", "json"] | dict[str, Any] = ""
    think: ReasoningEffort | bool | None = None
    logprobs: bool = False
    top_logprobs: Count = 0

    def to_request(self) -> pb.GenerateRequest | None:
        """None if there is nothing to answer, which is how clients load and unload a model."""
        if (request := self._input()) is None:
            return None
        request.model = self.model
        request.params.MergeFrom(self.options.to_params())
        request.params.logprobs, request.params.top_logprobs = self.logprobs, self.top_logprobs
        if isinstance(self.format, dict):
            request.constraint.json_schema, request.constraint.strict = (
                json_text(self.format),
                False,
            )
        elif self.format:
            request.constraint.json_object = True
        if isinstance(self.think, bool):
            request.reasoning_effort = "medium" if self.think else "none"
        elif self.think:
            request.reasoning_effort = self.think
        return request

    @abstractmethod
    def _input(self) -> pb.GenerateRequest | None: ...


class OllamaMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    thinking: str = ""
    images: Images = []
    tool_calls: list[ChatTool] = Field([], fail_fast=True)
    tool_name: str = ""
    tool_call_id: str = ""

    def to_message(self) -> pb.Message:
        return pb.Message(
            role=self.role,
            content=self.content,
            images=[pb.Image(data=each, skippable=self.role == "tool") for each in self.images],
            reasoning=self.thinking,
            tool_calls=[call.to_call(index) for index, call in enumerate(self.tool_calls)],
            name=self.tool_name,
            tool_call_id=self.tool_call_id,
        )


class OllamaChatBody(OllamaBody):
    unsupported = {"images": ([],)}

    messages: Annotated[
        list[OllamaMessage],
        Field(max_length=limits.MESSAGES, fail_fast=True),
        BeforeValidator(check_parts),
    ] = []
    tools: Tools = []

    def _input(self) -> pb.GenerateRequest | None:
        if not (messages := list(_with_call_ids(self.messages))):
            return None
        return pb.GenerateRequest(
            messages=messages,
            tools=[tool.to_tool() for tool in self.tools],
            continue_final_message=ends_with_prefill(messages),
        )


class OllamaGenerateBody(OllamaBody):
    unsupported = {"template": ("",), "context": ([],)}

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False
    images: Images = []

    def _input(self) -> pb.GenerateRequest | None:
        if self.images and (self.raw or self.suffix):
            raise BadRequest("images need the chat template; leave out raw and suffix", "images")
        if self.suffix:
            return pb.GenerateRequest(infill=pb.Infill(prefix=self.prompt, suffix=self.suffix))
        if not (self.prompt or self.images):
            return None
        if self.raw:
            return pb.GenerateRequest(prompt=self.prompt)
        system = [pb.Message(role="system", content=self.system)] if self.system else []
        images = [pb.Image(data=each) for each in self.images]
        question = pb.Message(role="user", content=self.prompt, images=images)
        return pb.GenerateRequest(messages=[*system, question])


def _with_call_ids(turns: Sequence[OllamaMessage]) -> Iterator[pb.Message]:
    """Ollama's clients pair a result with its call by name or order, and templates do so by id.

    An id comes from the call's place, so it is the same in every later prompt.
    """
    waiting: list[pb.ToolCall] = []
    for at, turn in enumerate(turns):
        message = turn.to_message()
        for call in message.tool_calls:
            call.id = call.id or f"call_{at}_{call.index}"
        if message.role == "assistant":
            waiting = list(message.tool_calls)
        elif message.role == "tool" and waiting:
            call = waiting.pop(_answered(message, waiting))
            message.tool_call_id, message.name = call.id, message.name or call.name
        yield message


def _answered(result: pb.Message, calls: Sequence[pb.ToolCall]) -> int:
    """The place of the call that a result answers. Only the first few are searched."""
    near = list(enumerate(calls[:64]))
    by_id = [at for at, call in near if call.id == result.tool_call_id]
    by_name = [at for at, call in near if call.name == result.name]
    return (by_id or by_name or [0])[0]
