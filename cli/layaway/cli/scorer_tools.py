"""`layaway scorer train` and `layaway scorer eval`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from layaway.cli.flags import LAYA, panel, read_settings, with_settings
from layaway.cli.terminal import printable
from layaway.shared.extras import needs_extra
from layaway.shared.runtime.logs import configure_logs

_Files = Annotated[
    list[Path],
    typer.Argument(
        metavar="FILE...",
        help="JSON Lines or CSV with the fields text and label. Laya labels a file that has none.",
        show_default=False,
    ),
]
_Encoding = Annotated[
    str | None, typer.Option(metavar="NAME", help="The files' encoding; detected unless set.")
]
_CONFIDENCE = panel(
    "First tier",
    ("classifier_confidence", "P", "Below this probability it defers to Laya."),
)
_CLASSIFIER = panel(
    "First tier",
    ("classifier", "FILE", "A file from train; the built-in classifier unless set."),
)


@with_settings(_CONFIDENCE, LAYA)
def train(
    files: _Files,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="Where to write the classifier.")
    ] = Path("classifier.npz"),
    pretrained: Annotated[
        bool,
        typer.Option(
            "--pretrained",
            help="Start from pretrained word embeddings, which need fewer examples and carry "
            "across languages. Downloads 2.2 GB once, for training only.",
        ),
    ] = False,
    encoding: _Encoding = None,
    **flags: Any,
) -> None:
    """Fit the first tier to your own prompts, and show how it does in cross-validation."""
    settings = read_settings(flags)
    configure_logs("train", settings)
    with needs_extra("scorer"):
        from layaway.scorer.training import train_classifier
    report = train_classifier(files, output, settings, encoding=encoding, pretrained=pretrained)
    print(printable(f"Cross-validation\n{report}"))
    print(f"\nWrote {output}. To use it, set classifier to that path in the configuration.")


@with_settings(_CLASSIFIER, _CONFIDENCE, LAYA)
def evaluate(files: _Files, encoding: _Encoding = None, **flags: Any) -> None:
    """Show the first tier's accuracy, its confusion and the share that it defers to Laya."""
    settings = read_settings(flags)
    configure_logs("eval", settings)
    with needs_extra("scorer"):
        from layaway.scorer.training import evaluate_classifier
    print(printable(str(evaluate_classifier(files, settings, encoding=encoding))))
