"""Tokens, the roster, and copying. `make test-network` has whole machines."""

import json
import random

import pytest
from cryptography import x509
from hypothesis import given
from hypothesis import strategies as st

from layaway.router.joining import manifests
from layaway.router.joining.authority import Authority, new_signing_request
from layaway.router.joining.machine import sources
from layaway.router.joining.machine.copying import Copier
from layaway.router.joining.machine.store import WeightStore
from layaway.router.joining.roster import Roster
from layaway.router.joining.tokens import JoinToken
from layaway.shared.errors import (
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    Unavailable,
)
from layaway.shared.settings.models import ModelSettings
from layaway.shared.settings.server import ServerSettings
from layaway.v1 import fleet_pb2

TOKEN = JoinToken(bytes(range(16)), bytes(range(32)), 50052, ("192.0.2.1", "2001:db8::1", "desk"))
TEXT = TOKEN.encode()


def test_a_token_that_a_terminal_wrapped_reads_the_same():
    assert TEXT.isalnum()
    assert JoinToken.decode(f" {TEXT[:80]}\r\n{TEXT[80:]}\n") == TOKEN


@given(st.integers(0, len(TEXT) - 1), st.sampled_from(["", "a", "7", "aa", "=", "é", "\0"]))
def test_any_slip_in_a_token_is_named(place, replacement):
    if (altered := TEXT[:place] + replacement + TEXT[place + 1 :]) != TEXT:
        with pytest.raises(InvalidArgument, match="the token is damaged"):
            JoinToken.decode(altered)


def test_invitations_are_limited_and_expire_and_revoking_outlasts_a_restart(tmp_path):
    now = [0.0]
    roster = Roster(tmp_path, lambda: now[0])
    secrets = [roster.invite(10) for _ in range(64)]
    with pytest.raises(FailedPrecondition, match="64 invitations"):
        roster.invite(10)
    assert roster.admit(secrets[0], "one", "a/b\x1b") == "a-b-"
    assert roster.admit(secrets[1], "two", "a-b-") == "a-b--2"
    now[0] = 10
    with pytest.raises(PermissionDenied):
        roster.admit(secrets[2], "three", "late")

    roster.revoke("a-b-")
    assert Roster(tmp_path).machines == {"two": "a-b--2"}


def test_a_certificate_has_only_the_name_that_the_authority_chose_and_signs_nothing(tmp_path):
    authority = Authority(tmp_path)
    pem = authority.certify(new_signing_request()[1], "one.test")

    extension = x509.load_pem_x509_certificate(pem).extensions.get_extension_for_class
    assert list(extension(x509.SubjectAlternativeName).value) == [x509.DNSName("one.test")]
    assert not extension(x509.BasicConstraints).value.ca
    assert (tmp_path / "authority.key").stat().st_mode & 0o077 == 0
    assert Authority(tmp_path).fingerprint == authority.fingerprint
    with pytest.raises(InvalidArgument):
        authority.certify(b"no request", "two.test")


@pytest.mark.parametrize(
    "setting", ["backend", "library", "tokenizer", "options", "source", "draft"]
)
def test_code_and_paths_are_neither_sent_nor_taken(tmp_path, setting):
    table = {setting: {"a": "b"} if setting == "options" else "/own", "ctx": 64}
    sent = manifests.write_settings(ModelSettings(**{"source": "m.gguf"} | table))
    assert json.loads(sent) == {"ctx": 64}
    with pytest.raises(InvalidArgument, match=f"takes no {setting}"):
        manifests.read_settings(
            fleet_pb2.FleetModel(settings=json.dumps(table)), {"source": tmp_path}
        )


class FlakySource:
    name = "flaky"

    def __init__(self, path, chance):
        self._path, self._chance = path, chance

    async def read(self, file, index):
        data, draw = manifests.read_chunk(self._path, index), self._chance.random()
        if draw < 0.1:
            raise Unavailable("it died")
        return data[:-1] if draw < 0.2 else data[::-1] if draw < 0.3 else data


@pytest.mark.parametrize("seed", range(8))
async def test_a_copy_ends_whole_whatever_its_sources_and_the_disk_did(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(manifests, "CHUNK_BYTES", 64)
    chance, original = random.Random(seed), tmp_path / "original"
    original.write_bytes(chance.randbytes(chance.randrange(1000, 2000)))
    gguf = fleet_pb2.FleetGguf(parts=[manifests.hash_file(original)])

    for _ in range(200):
        store = WeightStore(tmp_path / "copies")
        (copy,) = store.copies_of(gguf)
        try:
            await Copier(store, ServerSettings()).copy(
                copy, [FlakySource(original, chance) for _ in "ab"]
            )
            break
        except Unavailable:
            assert not copy.path.exists()
            with copy.path.with_suffix(".partial").open("ab") as partial:
                partial.write(b"half a chunk")

    assert copy.path.read_bytes() == original.read_bytes()


async def test_the_hub_is_a_source_but_only_by_a_hub_id(
    tmp_path, hub, home, tiny_llama, monkeypatch
):
    for name, value in home.items():
        monkeypatch.setenv(name, value)
    hub.publish("acme/last", {"m-Q8_0.gguf": tiny_llama})
    file, store = manifests.hash_file(tiny_llama), WeightStore(tmp_path)
    gguf = fleet_pb2.FleetGguf(parts=[file], hub_id="acme/last")
    (copy,) = store.copies_of(gguf)

    await Copier(store, ServerSettings()).copy(copy, [sources.HubSource(gguf)])

    assert copy.path.read_bytes() == tiny_llama.read_bytes()
    with pytest.raises(NotFound):
        await sources.HubSource(fleet_pb2.FleetGguf(hub_id=str(tiny_llama))).read(file, 0)
