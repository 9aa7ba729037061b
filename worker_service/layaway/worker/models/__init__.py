"""From a model's source, as an operator writes it, to a checked GGUF on local disk."""

from layaway.worker.models.fetching import fetch, fetch_all, fetch_projector
from layaway.worker.models.model_file import ModelFile

__all__ = ["ModelFile", "fetch", "fetch_all", "fetch_projector"]
