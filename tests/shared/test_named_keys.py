"""`[keys.NAME]` tables, and the router's table of keys."""

import pytest

from layaway.shared.errors import ConfigurationError, Unauthenticated
from layaway.shared.runtime.auth import PublicGate
from layaway.shared.settings import Settings
from layaway.shared.settings.loading import load_settings


@pytest.fixture
def read(tmp_path):
    def read(text, **environment):
        (tmp_path / "layaway.toml").write_text(text, encoding="utf-8")
        return load_settings(config=tmp_path / "layaway.toml", environment=environment)

    return read


def caller(gate, key):
    return gate.admit({"x-api-key": key})


def test_every_key_has_a_name_and_terms(read):
    gate = PublicGate(
        read("""
        api_key = ["plain", "night"]
        operator_key = "boss"
        [keys.nightly]
        key = "night"
        weight = 0.5
        priority = "background"
        """)
    )
    assert [each.key_name for each in gate.callers] == ["api_key:1", "nightly", "operator"]
    assert [each.operator for each in gate.callers] == [False, False, True]
    assert [each.terms.weight for each in gate.callers] == [1, 0.5, 1]
    assert "night'" not in repr(caller(gate, "night"))


def test_naming_a_key_keeps_its_sessions():
    unnamed, named = Settings(api_key="k"), Settings(keys={"editor": {"key": "k"}})
    assert caller(PublicGate(unnamed), "k").tenant == caller(PublicGate(named), "k").tenant


def test_a_key_can_come_from_a_variable(read):
    settings = read("[keys.chat-app]\nweight = 2", LAYAWAY_KEY_CHAT_APP="secret\n")
    assert caller(PublicGate(settings), "secret").key_name == "chat-app"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[keys.a]\nweight = 2", "set LAYAWAY_KEY_A"),
        ("[keys.a]\nkey = 31337", "keys.a.key: Input should be a valid string$"),
        ("[keys.a]\nkey = 'secret '", "no space"),
        ("[keys.a]\napi_key = 'secret'", "it is called key"),
        ("[keys.a]\nkey = 'secret'\nweight = 0", "keys.a.weight"),
        ("[keys.a]\nkey = 'secret'\nwieght = 1", "did you mean weight"),
        ("[keys.a]\nkey = 'secret'\npriority = 'low'", "'interactive' or 'background'"),
        ("[keys.a]\nkey = 'secret'\n[keys.b]\nkey = 'secret'", "keys.b has the same key as keys.a"),
        ("operator_key = 'secret'\n[keys.a]\nkey = 'secret'", "same key as operator_key"),
        ("[keys.operator]\nkey = 'secret'", "kept for operator_key"),
        ("[keys.'a b']\nkey = 'secret'", "letters, digits"),
        ("[keys.a.b]\nkey = 'secret'", "quote a name"),
        ("[keys]\na = 'secret'", r"\[keys.NAME\]"),
    ],
)
def test_a_bad_table_is_explained_without_its_key(read, text, message):
    with pytest.raises(ConfigurationError, match=message) as refusal:
        read(text)
    assert "secret" not in str(refusal.value)


def test_keys_can_be_replaced_but_not_all_removed():
    gate = PublicGate(Settings(api_key="old"))
    gate.replace_keys(Settings(keys={"editor": {"key": "new"}}))
    with pytest.raises(Unauthenticated):
        caller(gate, "old")
    with pytest.raises(ConfigurationError, match="open the server to everyone"):
        gate.replace_keys(Settings())
    assert caller(gate, "new").key_name == "editor"
