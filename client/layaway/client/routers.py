"""Several routers behind one channel, and a call's tries at them."""

from collections.abc import Callable
from time import monotonic
from typing import Any, Generic, TypeVar

import grpc

from layaway.client.connection import CallArguments, Connection, never_connected
from layaway.shared.errors import LayawayError, Overloaded, Unavailable
from layaway.shared.runtime.auth import REQUEST_ID

_FIRST_WAIT = 0.05
_LONGEST_WAIT = 1.0

Channel = TypeVar("Channel", grpc.Channel, grpc.aio.Channel)


class Routers(Generic[Channel]):
    """Stands in for a stub's channel. Calls go to one router until it is lost, then to the next."""

    def __init__(
        self,
        connection: Connection,
        secure: Callable[..., Channel],
        insecure: Callable[..., Channel],
    ) -> None:
        self.connection = connection
        self.channels: list[Channel] = [
            secure(address, connection.credentials, connection.options(address))
            if connection.credentials
            else insecure(address, connection.options(address))
            for address in connection.addresses
        ]
        self.current = 0
        self.ever_reached = False

    def unary_unary(self, *method: Any, **how: Any) -> Callable[..., Any]:
        return self._on_current([each.unary_unary(*method, **how) for each in self.channels])

    def unary_stream(self, *method: Any, **how: Any) -> Callable[..., Any]:
        return self._on_current([each.unary_stream(*method, **how) for each in self.channels])

    def stream_unary(self, *method: Any, **how: Any) -> Callable[..., Any]:
        return self._on_current([each.stream_unary(*method, **how) for each in self.channels])

    def leave(self, lost: int) -> None:
        """Calls that lose one router together all move on to the same next one."""
        if self.current == lost:
            self.current = (lost + 1) % len(self.channels)

    def _on_current(self, callables: list[Any]) -> Callable[..., Any]:
        return lambda *request, **arguments: callables[self.current](*request, **arguments)


class Tries:
    """Decides whether a failed call is sent again, and when.

    Every call tries each router once. A `patient` one, which is a reply, then waits for a router
    to come back, unless nothing suggests that there ever was one.
    """

    def __init__(self, routers: Routers[Any], patient: bool = False) -> None:
        self._routers = routers
        self._patient = patient
        timeout = routers.connection.arguments["timeout"]
        self._deadline = None if timeout is None else monotonic() + timeout
        self._router = routers.current
        self._began_at = 0.0
        self._interrupted = False
        self._failures = 0
        self._waited = 0.0

    def begin(self) -> CallArguments:
        """The arguments of the next try. All tries share one deadline."""
        self._router, self._began_at = self._routers.current, monotonic()
        timeout = None if self._deadline is None else max(0, self._deadline - self._began_at)
        return {**self._routers.connection.arguments, "timeout": timeout}

    def progressed(self) -> None:
        self._routers.ever_reached = True
        self._interrupted, self._failures, self._waited = False, 0, 0.0

    def failed(self, failure: grpc.RpcError, repeatable: bool = True) -> float:
        """The seconds to wait before the next try. Raises the call's error if there is none."""
        routers = self._routers
        error = routers.connection.error(failure)
        if not (repeatable and self._may_pass(failure, error)):
            raise error from None
        if never_connected(failure) or _answered(failure):
            self._waited += monotonic() - self._began_at
        else:
            self._interrupted = True
        routers.leave(self._router)

        self._failures += 1
        rounds, into_round = divmod(self._failures, len(routers.channels))
        if not rounds:
            return 0
        wait = 0 if into_round else min(_LONGEST_WAIT, _FIRST_WAIT * 2 ** min(rounds - 1, 8))
        self._waited += wait
        if not self._can_wait(wait):
            raise error from failure
        return wait

    def _may_pass(self, failure: grpc.RpcError, error: LayawayError) -> bool:
        """The router is gone; or the reply is resuming, and this one has no worker or room yet."""
        if _answered(failure) or not isinstance(error, Unavailable):
            return self._interrupted and isinstance(error, Unavailable | Overloaded)
        return True

    def _can_wait(self, seconds: float) -> bool:
        routers = self._routers
        expects_one = self._interrupted or (routers.ever_reached and len(routers.channels) > 1)
        in_time = self._deadline is None or monotonic() + seconds < self._deadline
        patience = routers.connection.resume_wait if self._patient and expects_one else 0
        return in_time and self._waited < patience


def _answered(failure: grpc.RpcError) -> bool:
    """A router puts the request id in the trailers of every status that it sends itself."""
    return REQUEST_ID in dict(failure.trailing_metadata() or ())  # type: ignore[arg-type]
