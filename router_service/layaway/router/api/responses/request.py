"""The body of POST /v1/responses, and its translation to a `GenerateRequest`."""

from functools import cached_property
from typing import Any, Literal

from pydantic import AliasPath, Field, field_validator

from layaway.router.api.http.bodies import Count, Int32, Texts
from layaway.router.api.http.errors import BadRequest
from layaway.router.api.http.protocol import Json
from layaway.router.api.responses.history import InputItem, ToolsInput, to_messages
from layaway.router.api.responses.tools import (
    CallableTool,
    Choice,
    ResponseTools,
    choose,
    echo,
    flatten,
)
from layaway.router.api.shapes.messages import MAX_PARTS, TemplateFields, check_parts
from layaway.router.api.shapes.options import GenerationBody, ResponseFormat
from layaway.v1 import generation_pb2 as pb

_NEEDS_STORAGE = {
    "previous_response_id": "send the whole conversation as input",
    "conversation": "send the whole conversation as input",
    "prompt": "send its text as instructions",
    "background": "leave it out, and wait for the response",
}
_API_DEFAULTS = {"temperature": 1, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0}
"""A response must have these numbers. The model's own defaults apply, but only its worker knows."""


class TextFormat(ResponseFormat):
    name: str = ""
    description: str | None = None

    def to_constraint(self) -> pb.Constraint | None:
        if self.type == "json_schema" and self.value is None:
            raise BadRequest("text.format.schema is required", "text.format.schema")
        return super().to_constraint()

    def echo(self) -> Json:
        if self.value is None:
            return {"type": self.type or "text"}
        return self.model_dump(by_alias=True, exclude={"json_schema"})


class ResponsesBody(GenerationBody, TemplateFields):
    instructions: str | None = None
    input: list[InputItem] = Field([], max_length=MAX_PARTS, fail_fast=True)
    tools: ResponseTools = []
    tool_choice: Choice = "auto"
    parallel_tool_calls: bool = True

    n: Literal[1] = 1
    max_tokens: Int32 | None = Field(None, validation_alias="max_output_tokens")
    response_format: TextFormat = Field(TextFormat(), validation_alias=AliasPath("text", "format"))
    reasoning_effort: Any = Field("", validation_alias=AliasPath("reasoning", "effort"))
    include: Texts = []
    top_logprobs: Count = 0
    metadata: Json = {}

    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: bool = False

    @field_validator("input", mode="before")
    @classmethod
    def _read_text_as_message(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @field_validator("response_format", mode="before")
    @classmethod
    def _read_null_as_text(cls, given: Any) -> Any:
        return {} if given is None else given

    _check_parts = field_validator("input", mode="before")(check_parts)

    @cached_property
    def callable_tools(self) -> list[CallableTool]:
        added = [tool for item in self.input if isinstance(item, ToolsInput) for tool in item.tools]
        return flatten([*self.tools, *added])

    def to_generate_request(self) -> pb.GenerateRequest:
        for name, advice in _NEEDS_STORAGE.items():
            if getattr(self, name):
                raise BadRequest(
                    f"this server stores nothing, so it can't take {name}; {advice}", name
                )
        system = [pb.Message(role="system", content=self.instructions)] if self.instructions else []
        if not (messages := system + to_messages(self.input)):
            raise BadRequest("input is required", "input")
        tools, tool_choice = choose(self.callable_tools, self.tool_choice)
        logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        request = self.to_request(self.top_logprobs if logprobs else None)
        request.MergeFrom(
            pb.GenerateRequest(
                messages=messages,
                tools=tools,
                tool_choice=tool_choice,
                parallel_tool_calls=self.parallel_tool_calls,
                **self.to_template_options(),
            )
        )
        return self.choices(request)[0]

    def echo(self) -> Json:
        """The settings, which a response repeats."""
        return {
            "instructions": self.instructions,
            "tools": list(map(echo, self.tools)),
            "tool_choice": echo(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "text": {"format": self.response_format.echo()},
            "reasoning": {
                "effort": self.to_template_options()["reasoning_effort"] or None,
                "summary": None,
            },
            "max_output_tokens": self.max_tokens,
            **_API_DEFAULTS,
            **self.model_dump(include=set(_API_DEFAULTS), exclude_none=True),
            "top_logprobs": self.top_logprobs,
            "metadata": self.metadata,
            "prompt_cache_key": self.prompt_cache_key or None,
            "truncation": "disabled",
            "service_tier": "flex" if self.service_tier == "flex" else "default",
            "store": False,
            "background": False,
            "previous_response_id": None,
            "max_tool_calls": None,
            "safety_identifier": None,
        }
