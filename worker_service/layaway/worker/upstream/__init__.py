"""The adapter, which speaks `WorkerService` for another server: its upstream."""
