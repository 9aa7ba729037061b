"""Makes the KV transfers that scheduling has planned, and gives up those that take too long."""

import asyncio
import logging

from layaway.router.fleet.link import Link
from layaway.router.fleet.registry import Fleet
from layaway.router.kv.transfer import TransferMeter, transfer
from layaway.router.scheduling.cost_model import PlannedTransfer
from layaway.router.scheduling.request import Request
from layaway.router.scheduling.view import WorkerView
from layaway.shared.errors import LayawayError, Unavailable

log = logging.getLogger(__name__)

# A transfer is given up after these seconds, plus this many times what was predicted.
_TRANSFER_TIMEOUT = 2.0
_TRANSFER_PATIENCE = 5


async def prefetch(fleet: Fleet, request: Request, target: Link) -> None:
    """Makes the KV transfer that placement counted on. If it fails, the prompt is computed."""
    assert request.placement
    estimate = request.placement.chosen
    if not (plan := estimate.transfer):
        return
    predicted = estimate.start + estimate.wait + estimate.prefill
    request.awaits_transfer = True
    try:
        await copy_as_planned(fleet, request, plan, estimate.worker, target, predicted, "faster")
    except (LayawayError, TimeoutError) as error:
        log.info("can't move a conversation from %s: %r", plan.source.name, error)
    finally:
        request.awaits_transfer = False


async def copy_as_planned(
    fleet: Fleet,
    request: Request,
    plan: PlannedTransfer,
    target: WorkerView,
    link: Link,
    predicted_seconds: float,
    cause: str,
) -> None:
    """Also measures the bandwidth. It may raise TimeoutError too."""
    meter = TransferMeter(plan)
    if (source := fleet.handle(plan.source).link) is None:
        raise Unavailable(f"worker {plan.source.name} is down")
    try:
        async with asyncio.timeout(_TRANSFER_TIMEOUT + _TRANSFER_PATIENCE * predicted_seconds):
            conversation = plan.conversation_id
            await transfer(request.model, conversation, source, link, cause, meter, request.id)
    except TimeoutError:
        meter.measure()
        raise
    finally:
        if meter.bytes_per_second:
            target.bandwidth_from[plan.source.name] = meter.bytes_per_second
