"""Keys that contend for slots: the real schedulers on a virtual clock, and workers that count."""

from collections import Counter
from dataclasses import dataclass, field
from random import Random

from layaway.router.kv.prefix_index import PrefixIndex
from layaway.router.scheduling.policies import policy_named
from layaway.router.scheduling.request import Request
from layaway.router.scheduling.scheduler import Scheduler
from layaway.router.scheduling.view import Replica, StepCosts, WorkerView
from layaway.v1.worker_pb2 import Work

STEP = 0.1
"""In each step a running reply writes one token, unless a prompt is being computed."""
PREFILL_STEP = 100
_COSTS = StepCosts(STEP, 0, STEP / PREFILL_STEP)


@dataclass(eq=False)
class Job:
    router: Scheduler
    request: Request
    tokens: int
    prefill: int
    arrived: float
    first_token_seconds: float | None = None
    on_end: object = None


@dataclass
class Device:
    """Serves in a worker's order. It has one view for each router."""

    slots: int
    views: list
    jobs: list = field(default_factory=list)

    @property
    def running(self):
        return self.jobs[: self.slots]

    def remove(self, job):
        """The slot goes to the oldest job whose share has none running, else to the oldest."""
        self.jobs.remove(job)
        last = self.slots - 1
        served = {each.request.share for each in self.jobs[:last]}
        if waiting := self.jobs[last:]:
            self.jobs.remove(chosen := min(waiting, key=lambda it: it.request.share in served))
            self.jobs.insert(last, chosen)

    def replicas(self):
        work = [
            Work(
                call_id=job.request.id,
                share=job.request.share.label,
                running=place < self.slots,
                prefill_tokens=job.prefill,
                generated_tokens=job.request.written_tokens,
                expected_tokens=job.tokens,
            )
            for place, job in enumerate(self.jobs)
        ]
        return {"m": Replica(self.slots, active=True, pausable=True, costs=_COSTS, work=work)}


class Contention:
    def __init__(self, workers=1, slots=4, routers=1, seed=0):
        self.now, self.random = 0.0, Random(seed)
        self.written, self.prefilled, self.pauses = Counter(), Counter(), 0
        """Tokens are counted by share."""
        names = [f"w{number}" for number in range(workers)]
        self._devices = {
            name: Device(slots, [WorkerView(name) for _ in range(routers)]) for name in names
        }
        self.routers = [
            Scheduler(
                [device.views[number] for device in self._devices.values()],
                PrefixIndex().lookup,
                policy_named("fastest", self.random),
                10_000,
                lambda: self.now,
                self.random,
            )
            for number in range(routers)
        ]
        self._report()

    def send(self, share, tokens, prompt=0, router=0, on_end=None):
        request = Request(model="m", share=share, prompt_tokens=prompt, expected_tokens=tokens)
        job = Job(self.routers[router], request, tokens, prompt, self.now, on_end=on_end)
        self._submit(job)
        return job

    def keep_busy(self, share, requests, lengths, prompt=0, router=0):
        """Keeps so many requests unfinished. `lengths` is the least and the most tokens."""

        def another():
            self.send(share, self.random.randint(*lengths), prompt, router, another)

        for _ in range(requests):
            another()

    def run(self, seconds):
        for _ in range(round(seconds / STEP)):
            self.now += STEP
            for device in self._devices.values():
                self._step(device)
            self._report()

    def measure(self, seconds):
        """The tokens that each share writes in that time."""
        before = self.written.copy()
        self.run(seconds)
        return self.written - before

    def _submit(self, job):
        def start():
            job.request.on_interrupt = lambda: None
            self._devices[job.request.placement.worker.name].jobs.append(job)

        job.router.submit(job.request, start)

    def _step(self, device):
        for job in [job for job in device.running if job.request.interruption]:
            self._leave(device, job)
            job.request.pauses += 1
            self.pauses += 1
            self._submit(job)
        if job := min(device.running, key=lambda job: job.prefill or 1e9, default=None):
            computed = min(job.prefill, PREFILL_STEP)
            job.prefill -= computed
            self.prefilled[job.request.share] += computed
            if computed:
                return
        for job in device.running:
            self._write(job)
            if job.request.written_tokens == job.tokens:
                self._leave(device, job)
                if job.on_end:
                    job.on_end()

    def _write(self, job):
        request = job.request
        if not request.generated_tokens:
            request.first_token_at = self.now
        if job.first_token_seconds is None:
            job.first_token_seconds = self.now - job.arrived
        request.generated_tokens += 1
        self.written[request.share] += 1

    def _leave(self, device, job):
        device.remove(job)
        job.request.on_interrupt = None
        job.router.release(job.request)

    def _report(self):
        for device in self._devices.values():
            replicas = device.replicas()
            for view, router in zip(device.views, self.routers, strict=True):
                view.report(replicas, self.now)
                router.observe(view)
