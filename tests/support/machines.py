"""`layaway join` as a process, with a home of its own. Its one setting lets replies be held."""

import glob
import os
import signal
import subprocess
from pathlib import Path

from layaway.v1.router_pb2 import WORKER_HEALTH_READY
from tests.support.holds import HOOK
from tests.support.stack import LAYAWAY, ROOT


class JoinedMachine:
    def __init__(self, folder, launcher=()):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.name = self.folder.name
        self.credentials = self.folder / "cache/state/machine"
        self.popen = None
        self._launcher = launcher

    def start(self, *token):
        home = {"LAYAWAY_CACHE_DIR": "cache", "HF_HOME": "hub", "HF_HUB_CACHE": "hub"}
        env = os.environ | {key: str(self.folder / path) for key, path in home.items()}
        env |= {"PYTHONPATH": str(ROOT), "LAYAWAY_BEFORE_LOAD": HOOK}
        command = [*self._launcher, LAYAWAY, "join", *token, f"--name={self.name}"]
        with (self.folder / "log").open("ab") as log:
            self.popen = subprocess.Popen(
                command, env=env | {"HF_HUB_OFFLINE": "1"}, stdout=log, stderr=log
            )
        return self

    def stop(self, sig=signal.SIGKILL):
        if self.popen:
            self.popen.send_signal(sig)
            return self.popen.wait(60)
        return None

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def copies(self, pattern="*.gguf"):
        """Path.glob would raise if the machine removed a folder meanwhile."""
        found = glob.glob(f"cache/fleet/*/*/{pattern}", root_dir=self.folder)  # noqa: PTH207
        return sorted(self.folder / each for each in found)

    def worker(self, client):
        workers = client.status().workers
        return next((each for each in workers if each.name == f"{self.name}/cpu"), None)

    def serves(self, client, model):
        assert self.popen.poll() is None, self.log
        worker = self.worker(client)
        ready = worker and worker.health == WORKER_HEALTH_READY
        return ready and model in [each.name for each in worker.models]
