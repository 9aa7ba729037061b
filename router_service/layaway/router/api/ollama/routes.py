"""Ollama's routes."""

from layaway.router.api.http.protocol import HttpProtocol
from layaway.router.api.ollama import administration, embeddings, generation, models
from layaway.router.api.ollama.errors import ollama_error

OLLAMA = HttpProtocol(
    routes=[
        ("POST", "/api/chat", generation.chat),
        ("POST", "/api/generate", generation.generate),
        ("POST", "/api/embed", embeddings.embed),
        ("POST", "/api/embeddings", embeddings.embed_one),
        ("POST", "/api/show", models.show),
        ("POST", "/api/pull", administration.pull),
        ("DELETE", "/api/delete", administration.delete),
        ("GET", "/api/tags", models.tags),
        ("GET", "/api/ps", models.running),
        ("GET", "/api/version", models.version),
    ],
    encode_error=ollama_error,
    prefixes=["/api/"],
)
