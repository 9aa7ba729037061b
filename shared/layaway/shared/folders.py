"""Where Layaway keeps files."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_dir() -> Path:
    """Converted models and, by default, cached state and measured speeds. It may not exist yet."""
    override = os.environ.get("LAYAWAY_CACHE_DIR")
    return Path(override).expanduser() if override else user_cache_path("layaway")
