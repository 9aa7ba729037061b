"""The worker: runs models on one device."""
