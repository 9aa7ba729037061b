"""Where Layaway keeps files."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_dir() -> Path:
    """Converted models, measured speeds and, by default, cached state. It may not exist yet."""
    override = os.environ.get("LAYAWAY_CACHE_DIR")
    return Path(override).expanduser() if override else user_cache_path("layaway")
