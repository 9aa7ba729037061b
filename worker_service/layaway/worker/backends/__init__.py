"""Backends run models. Each implements the interface in `base.py`."""
