"""Llama-architecture safetensors to GGUF: exactly, or not at all."""
