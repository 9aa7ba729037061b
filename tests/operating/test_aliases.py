"""A model answers to its name, its aliases and its hub id, and is loaded once."""

import httpx2
import pytest
from pydantic import ValidationError

from layaway.client import Client
from layaway.shared.settings import Settings
from tests.support.scripted import scripted
from tests.support.stack import Process


def test_a_hub_id_goes_to_the_first_model_that_no_name_or_alias_outranks():
    settings = Settings(
        models={
            "q4": {"source": "acme/big:Q4_K_M"},
            "q8": {"source": "acme/big:Q8_0", "aliases": ["best", "acme/small"]},
            "small": {"source": "acme/small"},
            "file": {"source": "models/file.gguf"},
        }
    )

    assert {name: settings.model(name).aliases for name in settings.models} == {
        "q4": ["acme/big:Q4_K_M", "acme/big"],
        "q8": ["best", "acme/small", "acme/big:Q8_0"],
        "small": [],
        "file": [],
    }


@pytest.mark.parametrize(
    ("alias", "message"), [("a", "both answer to a"), ("auto", "named 'auto'")]
)
def test_an_alias_that_is_taken_is_refused(alias, message):
    with pytest.raises(ValidationError, match=message):
        Settings(models={"a": {"source": "a.gguf"}, "b": {"source": "b.gguf", "aliases": [alias]}})


def test_aliases_share_one_loaded_model_and_one_cache(tmp_path):
    journal = tmp_path / "journal"
    model = scripted("acme/m:Q4", settings={"aliases": ["gpt-4o"]}, journal=str(journal))
    models = {"other": scripted(), "m": model}
    prompt = "One long prompt, which is cached. " * 8
    with (
        Process(tmp_path, "serve", "--device=cpu", models=models) as server,
        Client(server.address) as client,
    ):
        names = ["m", "gpt-4o", "acme/m:Q4", "acme/m", "hf.co/acme/m:latest"]
        replies = [client.generate(prompt, model=n, max_tokens=4, session="s") for n in names]

        assert all(reply.usage.reused_tokens > 200 for reply in replies[1:])
        assert journal.read_text().count(" activate") == 1
        assert client.save_state("s", model="gpt-4o")
        assert client.clear_state("s", model="acme/m") == 1
        assert client.unload("gpt-4o").name == "m"
        shown = httpx2.get(f"{server.url}/v1/models/gpt-4o").json()
        assert (shown["id"], shown["aliases"]) == ("m", ["gpt-4o", "acme/m:Q4", "acme/m"])
        for name in names:
            assert httpx2.get(f"{server.url}/v1/models/{name}").json() == shown
