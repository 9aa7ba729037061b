"""Keeps in touch with the workers and the scorer: finds, starts, watches and stops them."""
