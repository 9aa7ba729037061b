import pytest

from layaway.router.fleet.settings_checks import check_serve
from layaway.shared.errors import ConfigurationError
from layaway.shared.settings import Settings
from layaway.shared.settings.loading import load_settings
from layaway.worker.upstream.names import served_name


def load(upstream, **flags):
    return load_settings({"upstream": upstream, **flags}, environment={})


def test_flags_and_variables_give_bare_urls():
    variables = {"LAYAWAY_UPSTREAM": "http://a:1, https://b/api/v3/"}
    loaded = load_settings(environment=variables)
    assert [it.base_url for it in loaded.upstreams] == ["http://a:1/v1", "https://b/api/v3"]
    assert [it.name for it in loaded.upstreams] == ["a:1", "b"]
    assert Settings.model_validate_json(loaded.model_dump_json()) == loaded


@pytest.mark.parametrize(
    ("upstream", "message"),
    [
        ("localhost:11434", "http://HOST:PORT"),
        ("ftp://a", "http://HOST:PORT"),
        ("http://a:99999", "Port out of range"),
        ("http://me:secret@a", "set the upstream's api_key"),
        ("http://a/v1?key=secret", "set the upstream's api_key"),
        ({"url": "http://a", "api_key": "a secret"}, "api_key"),
        ({"url": "http://a", "tls_ca": "ca.pem"}, "https://"),
        ({"url": "http://a", "alias": {}}, "did you mean aliases?"),
    ],
)
def test_a_bad_upstream_is_refused_without_showing_a_secret(upstream, message):
    with pytest.raises(ConfigurationError) as refusal:
        load([upstream])
    assert message in str(refusal.value) and "secret" not in str(refusal.value)


def test_two_upstreams_cant_have_one_name():
    with pytest.raises(ConfigurationError, match="the name a:1 is taken"):
        check_serve(load(["http://a:1/x/v1", "http://a:1/y/v1"]), [])


@pytest.mark.parametrize(
    ("model_id", "name", "vouched"),
    [
        ("/models/gemma-Q4.gguf", "gemma-Q4", False),
        ("org/model", "org/model", False),
        ("phi:latest", "phi", False),
        ("qwen3.5:9b", "qwen", True),
        ("theirs:latest", "ours", True),
        ("qwen:latest", "qwen@a", False),
    ],
)
def test_only_an_alias_joins_a_model_to_ours(model_id, name, vouched):
    upstream = {"url": "http://a", "aliases": {"theirs": "ours"}}
    models = {"qwen": {"source": "qwen.gguf", "aliases": ["qwen3.5:9b"]}}
    settings = Settings(upstream=[upstream], models=models)
    assert served_name(model_id, settings.upstreams[0], settings) == (name, vouched)
