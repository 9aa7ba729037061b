"""Which GGUF of a hub repository is taken."""

import pytest

from layaway.shared.errors import FailedPrecondition, NotFound
from layaway.worker.models import fetch
from layaway.worker.models.picking import model_name, pick_projector

REPOSITORY = "acme/tiny-GGUF"


@pytest.mark.parametrize(
    ("tag", "quant", "picked", "others"),
    [
        ("", None, "tiny.q4_k_m.gguf", ["tiny.f16.gguf", "tiny.q8_0.gguf"]),
        ("", None, "tiny-UD-Q4_K_M.gguf", ["tiny-Q8_0.gguf"]),
        ("", None, "tiny-Q4_K_M.gguf", ["tiny-UD-Q4_K_M.gguf"]),
        ("", None, "tiny-Q8_0.gguf", ["tiny-F16.gguf", "tiny-Q4_0.gguf"]),
        ("", None, "tiny-IQ4_XS.gguf", ["tiny-NVFP4.gguf", "tiny-Q6_K.gguf"]),
        ("", None, "model.gguf", ["mmproj-f16.gguf", "model.imatrix.gguf"]),
        ("", None, "tiny-MTP-Q4_K_M.gguf", ["tiny-MTP-Q8_0.gguf"]),
        ("", None, "eagle3-tiny-Q8_0.gguf", ["eagle3-tiny-F16.gguf"]),
        ("", "q8_0", "tiny-Q8_0.gguf", ["tiny-Q4_K_M.gguf"]),
        ("", "q6_k", "tiny-Q4_K_M.gguf", ["tiny-Q8_0.gguf"]),
        (":F16", "q8_0", "tiny-F16.gguf", ["tiny-BF16.gguf", "tiny-Q8_0.gguf"]),
        (":IQ2_M", None, "tiny-UD-IQ2_M.gguf", ["tiny-UD-IQ2_XXS.gguf"]),
        (":UD-IQ2_M", None, "tiny-UD-IQ2_M.gguf", ["tiny-IQ2_M.gguf"]),
        (":nvfp4", None, "tiny-NVFP4.gguf", ["tiny-Q8_0.gguf"]),
        (":NEW9", None, "NEW9/tiny-NEW9.gguf", ["tiny-Q8_0.gguf"]),
        (":Q4_0", None, "tiny-Q4_0-imatrix.gguf", ["tiny-Q8_0.gguf"]),
        (":mtp-tiny-Q8_0.gguf", None, "mtp-tiny-Q8_0.gguf", ["tiny-Q8_0.gguf"]),
    ],
)
def test_one_file_is_picked(hub, publish, tag, quant, picked, others):
    publish(*others, picked)

    fetch(REPOSITORY + tag, quant)

    assert hub.downloads == [picked]


@pytest.mark.parametrize("kind", ["mtp", "eagle3", "dflash", "dspark", "mmproj"])
def test_drafts_and_projectors_are_not_the_model(publish, kind):
    publish(f"{kind}-tiny-Q4_K_M.gguf", f"tiny-{kind}-Q8_0.gguf", "tiny-Q8_0.gguf", "tiny-F16.gguf")

    assert fetch(REPOSITORY).path.name == fetch(f"{REPOSITORY}:Q8_0").path.name == "tiny-Q8_0.gguf"
    with pytest.raises(NotFound, match="no Q4_K_M GGUF"):
        fetch(f"{REPOSITORY}:Q4_K_M")


def test_a_tag_that_is_absent_or_ambiguous_lists_the_choices(publish):
    publish("big-Q8_0.gguf", "small-Q8_0.gguf", "small-F16.gguf")

    with pytest.raises(NotFound, match=r"no Q2_K GGUF.*F16, Q8_0"):
        fetch(f"{REPOSITORY}:Q2_K")
    for source in (REPOSITORY, f"{REPOSITORY}:Q8_0"):
        with pytest.raises(FailedPrecondition, match=r"big-Q8_0\.gguf, small-Q8_0\.gguf"):
            fetch(source)
    assert fetch(f"{REPOSITORY}:big-Q8_0.gguf").path.name == "big-Q8_0.gguf"


def test_different_models_of_unusual_quantizations_are_refused(publish):
    publish("big-Q2_K.gguf", "small-F16.gguf")

    with pytest.raises(FailedPrecondition, match=r"several models.*big-Q2_K\.gguf, small-F16"):
        fetch(REPOSITORY)


@pytest.mark.parametrize("order", [(None, "q8_0"), ("q8_0", None)])
def test_the_default_and_an_explicit_q8_0_are_cached_apart(hub, publish, order):
    publish("tiny-Q4_K_M.gguf", "tiny-Q8_0.gguf")

    first = {quant: fetch(REPOSITORY, quant).path.name for quant in order}
    hub.requests.clear()

    assert first == {None: "tiny-Q4_K_M.gguf", "q8_0": "tiny-Q8_0.gguf"}
    assert {quant: fetch(REPOSITORY, quant).path.name for quant in order} == first
    assert hub.requests == []


def test_a_model_that_the_last_release_cached_keeps_its_file(hub, publish, cache):
    publish("tiny-Q4_K_M.gguf", "tiny-Q8_0.gguf")
    released = fetch(f"{REPOSITORY}:Q8_0")
    # Release a5fdd78 wrote the same record, under this name, for the repository with no tag.
    (record,) = cache.glob("records/*.json")
    record.rename(record.with_name("tiny-GGUF-q8_0-e5c8fc187b3c.json"))
    hub.requests.clear()

    assert fetch(REPOSITORY) == fetch(REPOSITORY, "q8_0") == released
    assert hub.requests == []


def test_a_newer_quantization_leaves_stored_fingerprints_as_they_were():
    assert model_name("tiny-NVFP4.gguf") == "tiny-NVFP4"


@pytest.mark.parametrize(
    ("files", "model", "expected"),
    [
        (["mmproj-BF16.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf"], "a-Q4_0", "mmproj-F16.gguf"),
        (["mmproj-a-f16.gguf", "mmproj-a-Q8_0.gguf"], "a-Q4_0", "mmproj-a-Q8_0.gguf"),
        (["mmproj-a-Q8_0.gguf", "b.mmproj-f16.gguf"], "b.Q4_0", "b.mmproj-f16.gguf"),
        (["a/mmproj-Q8_0.gguf", "b/mmproj-F16.gguf"], "b/x-Q4_0", "b/mmproj-F16.gguf"),
        (["a-Q8_0.gguf", "mmproj.md"], "a-Q4_0", None),
    ],
)
def test_the_projector_that_belongs_to_the_model_is_picked(files, model, expected):
    assert pick_projector(files, model=f"{model}.gguf") == expected
