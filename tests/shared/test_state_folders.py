"""Which default state folder a server gets. Each is a process, whose locks end with it."""

import multiprocessing
from contextlib import contextmanager

import pytest

from layaway.shared.settings import Settings
from layaway.shared.state_folders import claim_state_dir

SPAWN = multiprocessing.get_context("spawn")


@pytest.fixture(autouse=True)
def first(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYAWAY_CACHE_DIR", str(tmp_path))
    return tmp_path / "state"


@contextmanager
def running(source, **settings):
    with SPAWN.Pool(1) as process:
        chosen = Settings(models={"m": {"source": source}}, **{"grpc_port": 7000} | settings)
        yield process.apply(claim_state_dir, (chosen, "router"))


def folder_of(source, **settings):
    with running(source, **settings) as folder:
        return folder


def test_a_server_that_is_opened_to_the_network_keeps_its_folder(first):
    assert folder_of("a") == first
    assert folder_of("b", host="0.0.0.0") == first
    assert folder_of("b", grpc_port=7001) == first
    assert folder_of("c", grpc_port=7002) == first / "2"


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
def test_a_start_that_found_its_port_taken_doesnt_mislead_the_next(first, host):
    with running("a"):
        assert folder_of("b", host=host) == first / "2"
    assert folder_of("b", host=host) == first


def test_nor_does_it_take_a_stopped_servers_folder_from_it(first):
    with running("a"):
        assert folder_of("b", grpc_port=7001) == first / "2"
        folder_of("b")
    assert folder_of("c", grpc_port=7001) == first / "2"
