"""`layaway connect`. In tests/agents, the real Codex and opencode run on what it prints."""

import json
import subprocess
import tomllib

import pytest

MODEL = "[bold]slow"


def test_codex_gets_toml_with_the_models_context(layaway, stack):
    settings = tomllib.loads(layaway("connect", "codex", MODEL).stdout)
    assert (settings["model"], settings["model_context_window"]) == (MODEL, 100_000)
    provider = settings["model_providers"][settings["model_provider"]]
    assert (provider["base_url"], provider["env_key"]) == (f"{stack.url}/v1", "LAYAWAY_API_KEY")


def test_opencode_gets_json_with_the_url_given_and_a_small_context_a_warning(layaway):
    done = layaway("connect", "opencode", "--url", "https://llm.example/v1/")
    provider = json.loads(done.stdout)["provider"]["layaway"]
    assert provider["options"]["baseURL"] == "https://llm.example/v1"
    assert provider["models"] == {"toy": {"limit": {"context": 2048, "output": 512}}}
    assert "--ctx" in done.stderr
    # `--ctx` can't raise a context beyond the model's own.
    assert "a model that was trained for 32768" in done.stderr


def test_a_model_may_be_named_by_an_alias(layaway):
    assert tomllib.loads(layaway("connect", "codex", "tortoise").stdout)["model"] == MODEL


@pytest.mark.parametrize(
    ("tool", "variables", "values"),
    [
        ("claude", "$ANTHROPIC_BASE_URL $ANTHROPIC_MODEL $ANTHROPIC_AUTH_TOKEN", "{} {} set-later"),
        (
            "aider",
            "$AIDER_OPENAI_API_BASE $AIDER_MODEL $AIDER_OPENAI_API_KEY",
            "{}/v1 openai/{} set-later",
        ),
    ],
)
def test_the_others_get_shell_that_reads_the_key_when_it_runs(
    layaway, stack, tool, variables, values
):
    script = layaway("connect", tool, MODEL).stdout + f'echo "{variables}"'
    output = subprocess.check_output(
        ["/bin/sh", "-c", script], env={"LAYAWAY_API_KEY": "set-later"}
    )
    assert output.decode().strip() == values.format(stack.url, MODEL)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["vim"], 2, "opencode"),
        (["codex", "other"], 1, "the models are toy"),
        (["codex", "--url", "localhost:8080"], 2, "http://"),
    ],
)
def test_a_wrong_argument_is_named(layaway, arguments, code, message):
    assert message in layaway("connect", *arguments, code=code).stderr
