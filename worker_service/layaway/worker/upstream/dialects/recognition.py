"""Finds out which kind of server an upstream is."""

from contextlib import suppress

from layaway.shared.errors import LayawayError
from layaway.shared.settings.upstream import UpstreamSettings
from layaway.worker.upstream.connection import Connection
from layaway.worker.upstream.dialects.base import Dialect
from layaway.worker.upstream.dialects.llama_server import LlamaServerDialect
from layaway.worker.upstream.dialects.ollama import OllamaDialect
from layaway.worker.upstream.dialects.openai import OpenAiDialect
from layaway.worker.upstream.dialects.vllm import VllmDialect


async def recognise(connection: Connection, settings: UpstreamSettings) -> Dialect:
    listed = (await connection.ask(f"{connection.api}/models"))["data"] or ()
    owners = {str(entry.get("owned_by")) for entry in listed}
    if owners == {"llamacpp"}:
        return LlamaServerDialect(connection)
    if owners == {"vllm"}:
        return VllmDialect(connection)
    # Layaway answers Ollama's routes too, and is better asked by OpenAI's.
    if owners != {"layaway"}:
        with suppress(LayawayError), connection.reading():
            if "version" in await connection.ask(f"{connection.root}/api/version"):
                return OllamaDialect(connection, settings.ctx)
    return OpenAiDialect(connection)
