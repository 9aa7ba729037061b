"""`layaway cache`: what is on this machine's disk."""

import json
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from layaway.cli.fleet import AsJson
from layaway.shared.extras import needs_extra
from layaway.shared.folders import cache_dir
from layaway.shared.sizes import human_size

_OTHER_FOLDERS = {
    "state": "cached conversations",
    "fleet": "models copied from a fleet",
    "converter": "llama.cpp's converter",
    "laya": "Laya",
}

app = typer.Typer(no_args_is_help=True, help="Show the models on this machine's disk, or free it.")


@app.command("list")
def list_models(as_json: AsJson = False) -> None:
    """Show each model's size and last use, and what else the cache holds."""
    from layaway.cli import tables

    with needs_extra("worker"):
        from layaway.worker.models import inventory
    models = [
        {
            "source": model.entry.source,
            "quantization": model.quantization,
            "bytes": model.size,
            "last_used": datetime.fromtimestamp(model.used_at).astimezone().isoformat(),
            "path": str(model.parts[0]),
        }
        for model in inventory.cached_models()
    ]
    other = {what: _size(cache_dir() / folder) for folder, what in _OTHER_FOLDERS.items()}
    other["what `layaway cache prune` would free"] = inventory.prunable_bytes()
    if as_json:
        print(json.dumps({"models": models, "other": other}))
    else:
        tables.print_cache(models, other)


@app.command()
def remove(model: Annotated[str, typer.Argument(help="As layaway cache list shows it.")]) -> None:
    """Delete a model's conversions, and what Layaway downloaded for it."""
    with needs_extra("worker"):
        from layaway.worker.models import inventory
    print(f"Freed {human_size(inventory.remove_model(model))}")


@app.command()
def prune() -> None:
    """Delete converted checkpoints, earlier versions and unfinished files. Every model stays."""
    with needs_extra("worker"):
        from layaway.worker.models import inventory
    print(f"Freed {human_size(inventory.prune())}")


def _size(folder: Path) -> int:
    size = 0
    for file in folder.rglob("*"):
        with suppress(OSError):  # A running server may have deleted it since.
            size += file.lstat().st_size if file.is_file() else 0
    return size
