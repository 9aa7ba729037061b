"""Gives a test's pods the cluster's names, and leaves the machine's resolver alone."""

import json
import os
import socket
from pathlib import Path

import grpc
import uvloop


def look_up(name):
    addresses = json.loads(Path(os.environ["CLUSTER_DNS_FILE"]).read_text()).get(name)
    if not addresses:
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
    return addresses


async def getaddrinfo(loop, name, port, **hints):
    return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (each, port)) for each in look_up(name)]


def resolving(open_channel):
    """gRPC has a resolver of its own."""

    def resolve_and_open(target, *arguments):
        name, _, port = target.removeprefix("dns:///").rpartition(":")
        host = name if name.startswith("127.") else look_up(name)[0]
        return open_channel(f"{host}:{port}", *arguments)

    return resolve_and_open


uvloop.Loop.getaddrinfo = getaddrinfo
grpc.aio.insecure_channel = resolving(grpc.aio.insecure_channel)
grpc.aio.secure_channel = resolving(grpc.aio.secure_channel)
