"""OpenAI's error object, which also serves the protocols that have none of their own."""

from layaway.router.api.http.errors import BadRequest, message_of, status_of
from layaway.router.api.http.protocol import Json
from layaway.shared.errors import Code, LayawayError, TooLong

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_CODES = {Code.UNAUTHENTICATED: "invalid_api_key", Code.UNIMPLEMENTED: "unsupported"}


def error_object(error: LayawayError) -> Json:
    status = status_of(error)
    code = "not_found" if status == 404 else _CODES.get(error.code, error.code.name.lower())
    fields = {
        "message": message_of(error),
        "type": _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error"),
        "param": error.param if isinstance(error, BadRequest) else None,
        "code": error.reason or code,
    }
    if isinstance(error, TooLong):
        # Some clients know an overflow by this code, and others by how its message opens.
        fields["code"] = "context_length_exceeded"
        fields["message"] = (
            f"This model's maximum context length is {error.context} tokens: {error}"
        )
    return {"error": fields}
