"""Ollama's error object."""

from layaway.router.api.http.errors import message_of
from layaway.router.api.http.protocol import Json
from layaway.router.api.http.streams import ndjson_line
from layaway.shared.errors import LayawayError, TooLong


def ollama_error(error: LayawayError) -> Json:
    if isinstance(error, TooLong):
        # Clients know an overflow by these words.
        excess = max(error.tokens - error.context, 1)
        which = "" if error.index is None else f"; {error}"
        return {"error": f"prompt too long; exceeded max context length by {excess} tokens{which}"}
    return {"error": message_of(error)}


def error_line(error: LayawayError) -> bytes:
    """It ends a stream."""
    return ndjson_line(ollama_error(error))
