import pytest

from layaway.router.fleet.settings_checks import check_serve
from layaway.shared.errors import ConfigurationError
from layaway.shared.settings import Settings
from layaway.shared.settings.loading import load_settings
from layaway.shared.settings.models import ModelSettings
from layaway.v1 import generation_pb2 as pb
from layaway.worker.upstream.dialects.base import GENERATES, UpstreamModel
from layaway.worker.upstream.generation import read_request
from layaway.worker.upstream.names import served_name
from layaway.worker.upstream.replica import UpstreamReplica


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


def prompt_options(defaults, roles=("user",), **fields):
    model = UpstreamModel("m", GENERATES, slots=1)
    replica = UpstreamReplica("m", model, ModelSettings(source="m", **defaults))
    request = pb.GenerateRequest(messages=[{"role": it, "content": "Hi"} for it in roles], **fields)
    return read_request(replica, request).prompt_options


def test_a_requests_effort_replaces_what_the_models_variables_say_about_thinking():
    kwargs = {"enable_thinking": False, "reasoning_effort": "low", "tone": "dry"}
    defaults = {"template_kwargs": kwargs}
    assert prompt_options(defaults).template_kwargs == kwargs
    assert prompt_options(defaults, reasoning_effort="high").template_kwargs == {"tone": "dry"}


def test_a_model_that_continues_final_messages_does_so_on_its_upstream():
    defaults, unfinished = {"continue_final_message": True}, ("user", "assistant")
    assert prompt_options(defaults, unfinished).continue_final_message
    assert not prompt_options(defaults).continue_final_message
    refused = prompt_options(defaults, unfinished, continue_final_message=False)
    assert not refused.continue_final_message
