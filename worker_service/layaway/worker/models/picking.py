"""Which of a hub repository's GGUFs is meant. It is the one that `llama-server -hf` would take,
except that we refuse to guess between different models."""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

from layaway.shared.errors import FailedPrecondition, NotFound
from layaway.worker.models.header import SPLIT_SUFFIX

_DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")
_PROJECTOR_QUANTS = ("Q8_0", "F16", "BF16", "F32")
# In lower case only, as in llama.cpp: `Qwen-MTP-Q8_0.gguf` is a whole model.
_DRAFT = re.compile(r"(mtp|eagle3|dflash|dspark)-")

_QUANTS = r"[IT]?Q\d(?:_[A-Z0-9]{1,3})*|B?FP?16|FP?32|MXFP4(?:_MOE)?"
_IN_NAME = r"(?:^|[-._])(?P<quant>(?:UD-)?(?:{}))(?=$|[-.])"
# Part of `fingerprints.of_hub_gguf`, so it never changes. New types go in the next one.
_FINGERPRINTED_QUANT = re.compile(_IN_NAME.format(_QUANTS), re.IGNORECASE)
_QUANT = re.compile(_IN_NAME.format(f"{_QUANTS}|NVFP4(?:_MOE)?"), re.IGNORECASE)


def model_name(file: str) -> str:
    """A GGUF's name without its folder, its quantization, its part number or `.gguf`."""
    return _FINGERPRINTED_QUANT.sub("", _stem(file))


def models_among(files: Iterable[str]) -> list[str]:
    """The language models, each split one by its first part. Drafts count if there is no other."""
    ggufs = [file for file in sorted(files) if _is_first_part(file) and not _is_accessory(file)]
    return [file for file in ggufs if not _DRAFT.search(_stem(file))] or ggufs


def with_tag(models: list[str], tag: str) -> list[str]:
    """Those of exactly that quantization, or else those with the tag as a word of their path."""
    word = re.compile(rf"(^|[-./]){re.escape(tag)}[-.]", re.IGNORECASE)
    exact = [file for file in models if _quant(file) == tag.upper()]
    return exact or [file for file in models if word.search(file)]


def pick(repository: str, files: Collection[str], tag: str | None, quant: str | None) -> str:
    """A tag must match. `quant` is taken if the repository has it."""
    if tag and tag in files and _is_first_part(tag):
        return tag
    models = models_among(files)
    if not tag and len(models) == 1:
        return models[0]
    wanted = [tag] if tag else [quant, *_DEFAULT_QUANTS] if quant else _DEFAULT_QUANTS
    for each in wanted:
        if matches := with_tag(models, each):
            _require_one_model(repository, matches, f"{each} models")
            # A model that is there both whole and split is taken whole.
            return min(matches, key=len)
    if tag or quant:
        offered = ", ".join(sorted({_quant(file) or file for file in models}))
        raise NotFound(
            f"{repository} has no {tag or quant} GGUF: "
            f"write {repository}:TAG, with one of {offered}"
        )
    _require_one_model(repository, models, "models")
    return models[0]


def pick_projector(files: Collection[str], tag: str | None = None, model: str = "") -> str | None:
    """A tag must match. One that is named after `model` comes first, and then one in its folder."""
    found = [file for file in sorted(files) if file.endswith(".gguf") and _is_projector(file)]
    if tag:
        found = [tag] if tag in found else with_tag(found, tag)

    def rank(file: str) -> tuple[bool, bool, int]:
        name = re.sub(r"mmproj[-._]|[-._]mmproj", "", model_name(file).lower())
        beside = PurePosixPath(file).parent == PurePosixPath(model).parent
        quant = (*_PROJECTOR_QUANTS, _quant(file)).index(_quant(file))
        return name != model_name(model).lower(), not beside, quant

    return min(found, key=rank, default=None)


def _require_one_model(repository: str, files: list[str], what: str) -> None:
    if len({_QUANT.sub("", _stem(file)) for file in files}) > 1:
        raise FailedPrecondition(
            f"{repository} has several {what}: "
            f"write {repository}:FILE, with one of {', '.join(files)}"
        )


def _is_first_part(file: str) -> bool:
    part = SPLIT_SUFFIX.search(file)
    return file.endswith(".gguf") and (part is None or int(part["number"]) == 1)


def _is_accessory(file: str) -> bool:
    """A projector or an importance matrix. `tiny-Q4_0-imatrix.gguf` is a model made with one."""
    stem = _stem(file).lower()
    is_matrix = stem.startswith("imatrix") or ("imatrix" in stem and not _quant(file))
    return is_matrix or _is_projector(file)


def _is_projector(file: str) -> bool:
    return "mmproj" in _stem(file).lower()


def _stem(file: str) -> str:
    return SPLIT_SUFFIX.sub("", PurePosixPath(file).name).removesuffix(".gguf")


def _quant(file: str) -> str:
    found = _QUANT.findall(_stem(file))
    return str(found[-1]).upper() if found else ""
