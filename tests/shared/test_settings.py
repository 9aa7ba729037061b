import contextlib
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layaway.shared.errors import ConfigurationError
from layaway.shared.settings import Settings
from layaway.shared.settings.keys import KeySettings
from layaway.shared.settings.loading import load_settings
from layaway.shared.settings.models import ModelSettings, SamplingDefaults
from layaway.shared.settings.router import Rule
from layaway.shared.settings.upstream import UpstreamSettings
from tests.support.stack import ROOT, toml

SAMPLE = '''\
# Réglages
grpc_port = 6000
state_dir = "états/模型"

[models."qwen2.5"]
source = "./modèles/小.gguf"
chat_template = """
one
two"""
'''


def keys_of(group):
    return [field.alias or name for name, field in group.model_fields.items()]


@pytest.fixture
def read(tmp_path):
    def read(content, environment=None, **flags):
        path = tmp_path / "réglages.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_settings(flags, config=path, environment=environment or {})

    return read


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_file_reads_the_same_however_it_was_saved(read, tmp_path, encoding, mark, line_end):
    loaded = read((mark + SAMPLE.replace("\n", line_end)).encode(encoding))
    assert loaded.grpc_port == 6000
    assert loaded.state_dir == tmp_path / "états/模型"
    assert Path(loaded.models["qwen2.5"].source) == tmp_path / "modèles/小.gguf"
    assert loaded.models["qwen2.5"].chat_template == "one\ntwo"


def test_a_code_page_is_read_and_named_in_a_warning(read, caplog):
    assert read("# Réglages du café\nname = 'été'".encode("cp1252")).name == "été"
    assert "réglages.toml is read as cp1252" in caplog.text


def test_an_ascii_key_that_resembles_utf7_is_kept(read):
    assert read("api_key = 'a+ZeVnLIqe-x'").api_keys == ["a+ZeVnLIqe-x"]


def test_relative_paths_start_from_the_files_folder_and_hub_ids_stay(read, tmp_path):
    loaded = read("classifier = 'tier.npz'\ntls_cert = 'c'\ntls_key = 'k'\nlaya = 'owner/repo'")
    assert (loaded.classifier, loaded.tls_cert) == (tmp_path / "tier.npz", tmp_path / "c")
    assert loaded.laya == "owner/repo"


@pytest.mark.parametrize("key", ["draft", "projector"])
def test_a_models_companion_starts_from_the_files_folder(read, tmp_path, key):
    loaded = read(f"[models.m]\nsource = 'owner/repo'\n{key} = './other.gguf'")
    assert getattr(loaded.models["m"], key) == str(tmp_path / "other.gguf")


def test_no_break_spaces_count_as_spaces_outside_strings(read):
    assert read("\u00a0name\u00a0=\u00a0'a\u00a0b'").name == "a\u00a0b"


def test_flags_come_before_variables_and_variables_before_the_file(read):
    variables = {"LAYAWAY_CTX": "200", "LAYAWAY_SLOTS": "2"}
    loaded = read("ctx = 100\nslots = 1\nthreads = 1", variables, ctx="300", slots=None)
    assert (loaded.ctx, loaded.slots, loaded.threads) == (300, 2, 1)


def test_a_zero_flag_is_not_taken_for_an_absent_one(read):
    assert read("idle_unload = 5", idle_unload=0).idle_unload == 0


def test_lists_and_sizes_can_be_given_in_variables(read):
    loaded = read("", {"LAYAWAY_WORKER": "a:1, b:2", "LAYAWAY_STATE_MEMORY": "16MiB"})
    assert loaded.workers == ["a:1", "b:2"]
    assert loaded.state_memory == 16 << 20


def test_the_variables_that_kubernetes_injects_are_passed_over(read):
    injected = {"LAYAWAY_ROUTER_PORT": "tcp://10.0.0.1:1", "LAYAWAY_GRPC_PORT": "tcp://10.0.0.1:1"}
    assert read("", injected).grpc_port == 50051


def test_a_model_argument_keeps_the_settings_of_its_table(tmp_path):
    (tmp_path / "a.toml").write_text('[models.small]\nsource = "owner/old"\nctx = 64')
    loaded = load_settings({}, ["big.gguf", "small=owner/new"], tmp_path / "a.toml", {})
    assert list(loaded.models) == ["big", "small"]
    assert (loaded.models["small"].source, loaded.models["small"].ctx) == ("owner/new", 64)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("polcy = 'laya'", "unknown setting polcy; did you mean policy?"),
        ("grpc-port = 1", "did you mean grpc_port?"),
        ("[models.a]\nsorce = 'x'", "unknown setting models.a.sorce; did you mean source?"),
        ("[models.a]\nsource = 'x'\nsampling.temp = 1", "did you mean temperature?"),
        ("[[rules]]\nclas = 'code'\nmodel = 'a'", "did you mean class?"),
        ("[models.a]\nsource = 'x'\nhost = 'h'", "above the file's first [table]"),
        ("[models.qwen2.5]\nsource = 'x'", '[models."qwen2.5"]'),
        ("[server]\nhost = 'h'", "remove the line [server]"),
        ("models = ['a.gguf']", "[models.NAME]"),
        ("worker = 'a:1'\nworkers = ['b:2']", "worker and workers are one setting"),
        ("ctx = 3", "ctx: Input should be greater than or equal to 16, not 3"),
        ("idle_unload = nan", "idle_unload: Input should be a finite number"),
        ("grpc_port = 80\nhttp_port = 80", "--grpc-port and --http-port are both 80"),
        ("host = “h”", "line 1, column 8); there is a left double quotation mark"),
        ('state_dir = "C:\\models"', "'single quotes'"),
        ('state_dir = "C:\\temp\\new"', "'single quotes'"),
        ("state_dir = '~nobody-here/x'", "names no user's home"),
        (b"PK\x03\x04....", "isn't a text file"),
    ],
)
def test_a_mistake_is_named_with_its_cure(read, content, message):
    with pytest.raises(ConfigurationError, match=re.escape(message)):
        read(content)


@pytest.mark.parametrize(
    "content",
    ["api_key = 'sécret'", "apikey = 'sécret'", "api_key = sécret", "operator_key = 7531"],
)
def test_an_error_never_shows_a_key(read, content):
    with pytest.raises(ConfigurationError) as raised:
        read(content)
    assert not re.search("sécret|7531", str(raised.value))


values = st.recursive(
    st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False, allow_subnormal=False)
    | st.sampled_from(["", "~x", "off", "1e999GiB", "a:1", ".", "x" * 5000])
    | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)
model_tables = st.dictionaries(st.sampled_from(keys_of(ModelSettings)), values, max_size=3)
tables = st.dictionaries(st.sampled_from(keys_of(Settings)), values, max_size=3)
files = st.one_of(
    tables.map(toml).map(str.encode),
    model_tables.map(lambda table: toml({"models": {"a": {"source": "x", **table}}}).encode()),
    st.builds(
        lambda at, noise: SAMPLE.encode()[:at] + noise + SAMPLE.encode()[at:],
        st.integers(0, len(SAMPLE)),
        st.binary(max_size=4),
    ),
)


@settings(max_examples=200)
@given(files)
def test_any_file_is_refused_cleanly_or_survives_the_trip_to_a_child(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "any.toml"
    path.write_bytes(content)
    with contextlib.suppress(ConfigurationError):
        loaded = load_settings(config=path, environment={})
        assert Settings.model_validate_json(loaded.model_dump_json()) == loaded


@pytest.mark.parametrize(
    "group", [Settings, ModelSettings, SamplingDefaults, Rule, KeySettings, UpstreamSettings]
)
def test_the_manual_lists_every_setting(group):
    manual = (ROOT / "docs/configuration.md").read_text(encoding="utf-8")
    assert [key for key in keys_of(group) if f"`{key}`" not in manual] == []


def test_the_manuals_example_loads(read):
    manual = (ROOT / "docs/configuration.md").read_text(encoding="utf-8")
    assert read(re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1]).models
