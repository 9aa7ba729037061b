"""The errors that callers see. Each has a gRPC status and a message that names the cause."""

from enum import IntEnum, StrEnum
from typing import ClassVar


class Code(IntEnum):
    """The gRPC status codes in use, by their wire numbers, so that raising one needs no gRPC."""

    CANCELLED = 1
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    UNAUTHENTICATED = 16


class LayawayError(Exception):
    """The base of every error that is meant to reach a caller or an operator as it is."""

    code: ClassVar[Code] = Code.INTERNAL
    reason: ClassVar[str] = ""
    """Distinguishes errors that share a code. It crosses gRPC in `details`."""

    @property
    def details(self) -> dict[str, str]:
        """Machine-readable fields, sent as trailing metadata."""
        return {"x-layaway-reason": self.reason} if self.reason else {}


class InvalidArgument(LayawayError):
    """The request is wrong, and would be wrong on any worker."""

    code = Code.INVALID_ARGUMENT


class ContextLimit(StrEnum):
    """What keeps a context from being longer."""

    MODEL = "model"
    CTX = "ctx"
    KV_TOKENS = "kv_tokens"
    MEMORY = "memory"


_CONTEXT_ADVICE: dict[str | None, str] = {
    ContextLimit.MODEL: ", which is the model's own limit; shorten it, or use another model",
    ContextLimit.CTX: ", which is set by ctx; raise --ctx",
    ContextLimit.KV_TOKENS: ", which is set by kv_tokens; raise or remove that setting",
    ContextLimit.MEMORY: (
        ", which is all that the worker's memory holds; raise --memory-budget, "
        "or set kv_type_k and kv_type_v to q8_0, or on a GPU set --ctx"
    ),
}


class TooLong(InvalidArgument):
    """The input doesn't fit this context. A worker with a larger one may take it."""

    def __init__(
        self, tokens: int, context: int, limit: str | None = None, index: int | None = None
    ) -> None:
        subject = "the prompt" if index is None else f"input {index}"
        super().__init__(f"{subject} has {tokens} tokens, too many for the context of {context}")
        self.index = index
        """Which of a request's inputs or documents it is, counted from 0."""
        self.tokens = tokens
        self.context = context
        self.limit = limit
        """A `ContextLimit`, where it is known."""

    def __str__(self) -> str:
        return super().__str__() + self.advice

    @property
    def advice(self) -> str:
        """The end of the message: which limit was met, and how to raise it."""
        cutting = "" if self.index is None else "; truncate would cut it"
        return _CONTEXT_ADVICE.get(self.limit, "") + cutting

    @property
    def details(self) -> dict[str, str]:
        sizes = {"x-layaway-tokens": str(self.tokens), "x-layaway-context": str(self.context)}
        sizes |= {} if self.index is None else {"x-layaway-input": str(self.index)}
        return sizes | ({"x-layaway-context-limit": str(self.limit)} if self.limit else {})


class NotFound(LayawayError):
    code = Code.NOT_FOUND


class ModelNotFound(NotFound):
    """No worker offers a model of that name."""

    reason = "model_not_found"


class FailedPrecondition(LayawayError):
    """The request is fine, but a model or a file is in no state to serve it."""

    code = Code.FAILED_PRECONDITION


class NoChatTemplate(FailedPrecondition):
    """The model can't take messages, on any worker."""

    reason = "no_chat_template"


class Unimplemented(LayawayError):
    """The model or its backend lacks a capability."""

    code = Code.UNIMPLEMENTED


class Overloaded(LayawayError):
    """A queue is full. The same request may succeed after `retry_after` seconds."""

    code = Code.RESOURCE_EXHAUSTED

    def __init__(self, message: str, retry_after: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after

    @property
    def details(self) -> dict[str, str]:
        return {"grpc-retry-pushback-ms": str(round(self.retry_after * 1000))}


class Unavailable(LayawayError):
    """This process can't serve the request now. Another may."""

    code = Code.UNAVAILABLE


class ModelUnavailable(Unavailable):
    """The worker is well, but can't get a model's files now, as when the hub is down."""

    reason = "model_unavailable"


class PeerUnreachable(Unavailable):
    """The worker is well, but can't fetch a state from the worker that it was told to."""

    reason = "peer_unreachable"


class Aborted(LayawayError):
    """The request was given up on, and trying it again is unwise."""

    code = Code.ABORTED


class Cancelled(LayawayError):
    code = Code.CANCELLED


class Paused(Cancelled):
    """A router had the reply stopped, and will continue it from its ids."""


class DeadlineExceeded(LayawayError):
    code = Code.DEADLINE_EXCEEDED


class Unauthenticated(LayawayError):
    code = Code.UNAUTHENTICATED


class PermissionDenied(LayawayError):
    code = Code.PERMISSION_DENIED


class ConfigurationError(FailedPrecondition):
    """A flag, a variable or the configuration file is wrong."""


def drop_tracebacks(error: BaseException) -> None:
    """Frees the frames of an error that has been handled, and with them its request.

    Those frames often refer back to the error, through a task or a job. The garbage collector
    would free such a cycle in the end, but it runs by the count of objects, not by their size.
    """
    pending = [error]
    while pending:
        each = pending.pop()
        pending += [cause for cause in (each.__cause__, each.__context__) if cause is not None]
        each.__traceback__ = each.__cause__ = each.__context__ = None
