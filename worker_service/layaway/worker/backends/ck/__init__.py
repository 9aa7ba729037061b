"""Compiled models: shared libraries with C-Kernel-Engine's `ck_model_*` interface."""

from layaway.worker.backends.ck.backend import open_backend

__all__ = ["open_backend"]
