"""A pod's container as a local process, with its own command, environment and volumes.

Three things differ from a container. The program is this checkout's and not an image's. Mount
paths are rewritten to folders. And the pod's own loopback address stands for a network namespace,
so `--host` is set to that.
"""

import base64
import math
import re
import subprocess
import sys
from functools import reduce
from pathlib import Path

import httpx2

from tests.deploy.rig.tools import HERE
from tests.support.stack import ROOT

_PROBER = httpx2.Client(verify=False, trust_env=False, headers={"connection": "close"})


class Pod:
    def __init__(self, node, manifest, address):
        self.manifest = manifest
        self.name = manifest["metadata"]["name"]
        self.address = address
        self.ready = False
        self.terminating = False
        self.exit_codes = []
        self.folder = node.folder / self.name
        self.folder.mkdir()
        self._node = node
        (self._container,) = manifest["spec"]["containers"]
        self.component = self._container["name"]
        self.ports = {each["name"]: each["containerPort"] for each in self._container["ports"]}

        volumes = {volume["name"]: volume for volume in manifest["spec"]["volumes"]}
        self._mounts = {
            mount["mountPath"]: self._folder_of(volumes[mount["name"]])
            for mount in self._container["volumeMounts"]
        }
        self.update_volumes()
        self.start()

    def update_volumes(self):
        """As the kubelet does about once a minute."""
        for volume in self.manifest["spec"]["volumes"]:
            for name, text in self._files_of(volume).items():
                (self.folder / "written").write_text(self._localise(text))
                (self.folder / "written").replace(self._folder_of(volume) / name)

    def start(self):
        container = self._container
        words = map(self._localise, container["command"] + container["args"])
        command = [re.sub("^--host=.*", f"--host={self.address}", word) for word in words]
        image = {
            "PATH": str(Path(sys.executable).parent),
            "PYTHONPATH": f"{HERE / 'rig/site'}:{ROOT}",
            "CLUSTER_DNS_FILE": str(self._node.network.dns_file),
            "HF_HUB_OFFLINE": "1",
        }
        env = {each["name"]: self._localise(self._value_of(each)) for each in container["env"]}
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                command, env=image | env, cwd=self.folder, stdout=log, stderr=log
            )

    def probe(self, kind):
        get = self._container[f"{kind}Probe"]["httpGet"]
        url = f"{get['scheme'].lower()}://{self.address}:{self.ports[get['port']]}{get['path']}"
        try:
            return _PROBER.get(url).is_success
        except httpx2.TransportError:
            return False

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def _localise(self, text):
        paths = "|".join(map(re.escape, self._mounts))
        return re.sub(rf"(?<![\w/.])({paths})\b", lambda path: str(self._mounts[path[0]]), text)

    def _folder_of(self, volume):
        claim = volume.get("persistentVolumeClaim")
        folder = self._node.folder / claim["claimName"] if claim else self.folder / volume["name"]
        folder.mkdir(exist_ok=True)
        return folder

    def _files_of(self, volume):
        if "configMap" in volume:
            return self._node.get(f"configmaps/{volume['configMap']['name']}")["data"]
        return self._node.secret(volume["secret"]["secretName"]) if "secret" in volume else {}

    def _value_of(self, variable):
        match variable.get("valueFrom"):
            case None:
                return variable["value"]
            case {"secretKeyRef": {"name": name, "key": key}}:
                return self._node.secret(name)[key]
            case {"fieldRef": {"fieldPath": path}}:
                return reduce(dict.get, path.split("."), self.manifest)
            case {"resourceFieldRef": {"resource": "requests.cpu"}}:
                cpu = self._container["resources"]["requests"]["cpu"]
                return str(math.ceil(int(cpu[:-1]) / 1000) if cpu.endswith("m") else cpu)
        raise NotImplementedError(variable)


def decoded(secret):
    return {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}
