"""What goes wrong during the soak. One worker takes every blow, so that the other grows old."""

import time
from collections import Counter
from random import Random

from tests.support.routing import PINNED, child, summary
from tests.support.stack import wait_until

SURVIVOR = "cpu"
FAULTS = ("kill", "fill_the_disk", "freeze", "stutter", "terminate")


class Faults:
    def __init__(self, server, disk, seed):
        self.counts = Counter()
        self._server = server
        self._disk = disk
        self._random = Random(seed)

    def run(self, over, interval):
        while not over.wait(interval):
            fault = FAULTS[self.counts.total() % len(FAULTS)]
            getattr(self, fault)()
            self.counts[fault] += 1

    def kill(self):
        self._until_gone(lambda worker: worker.kill())

    def terminate(self):
        self._until_gone(lambda worker: worker.terminate())

    def freeze(self):
        self._until_gone(lambda worker: worker.suspend())

    def stutter(self):
        """A freeze too short for the router to give the worker up."""
        worker = self._busy_victim()
        worker.suspend()
        time.sleep(self._random.uniform(0.2, 1))
        worker.resume()

    def fill_the_disk(self):
        def refusals():
            self._disk.fill()
            return self._server.log.count("can't write cached state")

        enough = refusals() + 20
        wait_until(lambda: refusals() >= enough, what="the workers to meet the full disk")
        self._disk.empty()

    def _until_gone(self, strike):
        worker = self._busy_victim()
        strike(worker)
        wait_until(lambda: not worker.is_running(), 120, "the router to reap the worker")

    def _busy_victim(self):
        def busy():
            time.sleep(0.05)
            victim = summary(self._server, PINNED)
            return victim.pid and victim.in_flight

        wait_until(busy, what="the victim to have work")
        return child(self._server, PINNED)
