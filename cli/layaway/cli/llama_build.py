"""The commands about this machine's build of llama.cpp, and the devices that it can use."""

from typing import Annotated

import typer

from layaway.cli.terminal import complain, note
from layaway.shared.extras import needs_extra
from layaway.shared.sizes import human_size


def build(
    backend: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="cpu, cuda, vulkan or metal; by default, as before."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Build even if it is up to date.")] = False,
) -> None:
    """Compile llama.cpp for this machine, with Layaway's tuning. CMAKE_ARGS adds options."""
    from tqdm import tqdm

    from layaway.worker.native import build as llama

    backend = backend or llama.installed_build().backend
    if llama.is_installed(backend) and not force:
        print(f"The tuned llama.cpp for {backend} is up to date. --force builds it again.")
        return
    llama.check_compilers(backend)
    note(f"Building llama.cpp for {backend}. This takes a few minutes.")
    with tqdm(total=100, bar_format="{l_bar}{bar}| {elapsed}", disable=None) as bar:
        llama.compile_and_install(backend, lambda percent: bar.update(percent - bar.n))
    print(f"Installed the tuned llama.cpp for {backend}. Restart running workers to use it.")


def devices() -> None:
    """List the devices that workers can use, and say which build of llama.cpp is installed."""
    with needs_extra("worker"):
        from layaway.worker.devices import describe_build, list_devices, rebuild_advice

        found = list_devices()
    for device in found:
        print(f"{device.name:10}{human_size(device.memory_bytes):>10}  {device.description}")
    note(describe_build())
    if advice := rebuild_advice():
        complain(advice, "warning")
