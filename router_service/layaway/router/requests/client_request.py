"""A caller's request: its scheduling state, and how to send it to a worker."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AbstractContextManager, aclosing, nullcontext, suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypeAlias, TypeVar

from layaway.router.fleet.link import Link
from layaway.router.fleet.worker import WorkerHandle
from layaway.router.kv.prefix_index import CachedConversation
from layaway.router.kv.transfer import upload
from layaway.router.requests.history import History
from layaway.router.requests.timeline import Timeline
from layaway.router.scheduling.request import Request
from layaway.router.scheduling.share import Share
from layaway.shared import limits
from layaway.shared.errors import LayawayError
from layaway.shared.prefix_hashes import session_hash
from layaway.shared.runtime.auth import Caller
from layaway.shared.runtime.offload import offload_if_large
from layaway.shared.runtime.parsing import parse_in_slices
from layaway.v1 import generation_pb2 as pb

Response = TypeVar("Response")


class ClientRequest(Request, ABC, Generic[Response]):
    """One object lives through all of a request's attempts, on however many workers."""

    repeatable = True
    """It can be sent again after a worker has refused or dropped it."""
    follows = False
    """An earlier part of its call has been served, so its key's limits can't refuse it."""

    def __init__(
        self, caller: Caller, session_name: str = "", background: bool = False, **state: Any
    ) -> None:
        terms = caller.terms
        share = Share(caller.tenant, terms.weight, background or terms.priority == "background")
        super().__init__(
            callers_id=caller.request_id, share=share, max_slots=terms.max_slots, **state
        )
        limits.check_names(model=self.model, device=self.device, session=session_name)
        self.caller = replace(caller, call_id=self.id, share=share.label)
        self._call = caller
        self.timeline = Timeline(self.caller)
        self.timeline.set_model(self.model)
        self.session_name = session_name
        if session_name:
            self.session = session_hash(caller.tenant, session_name)

    def came_with(self, other: "AnyRequest") -> bool:
        """Whether they came in one call, as the members of a batch do."""
        return self._call is other._call

    @abstractmethod
    async def send(self, worker: WorkerHandle, link: Link) -> Response:
        """Runs it, or what is left of it, on the worker."""

    def record(self, history: History) -> AbstractContextManager[None]:
        """Surrounds its whole life. Only requests for a reply have their timelines kept."""
        return nullcontext()

    def attempt(self, history: History) -> AbstractContextManager[None]:
        """Surrounds each attempt. Only requests for a reply have theirs recorded."""
        return nullcontext()

    def usage(self) -> pb.Usage:
        """The tokens that it has used, as far as they are known. Without a worker's count, they
        are estimated, so that hanging up early doesn't make a long prompt free."""
        usage = pb.Usage(completion_tokens=self.written_tokens)
        if self.placed_at:
            usage.prompt_tokens = max(0, self.prompt_tokens - self.earlier_tokens)
            usage.reused_tokens = min(self.first_cached_tokens, usage.prompt_tokens)
        return usage

    def clear_state(self, clear: pb.ClearStateRequest, model: str) -> None:
        """Workers clear only the attempts that they have. This holds for any later one."""
        return

    def finished_conversation(self) -> CachedConversation | None:
        """What it has left in the worker's cache."""
        return None


AnyRequest: TypeAlias = ClientRequest[Any]


class UnaryRequest(ClientRequest[Any]):
    """An RPC with one message each way, such as Tokenize or Embed."""

    def __init__(self, rpc: str, message: Any, caller: Caller, **state: Any) -> None:
        super().__init__(caller, model=message.model, **state)
        self.worker_name = ""
        self._rpc = rpc
        self._message = deepcopy(message)
        # A call that needs a slot runs the model. The others need only its tokenizer.
        if self.needs_slot:
            self._message.device, self._message.activate = "", True
        else:
            self._message.load = True

    async def send(self, worker: WorkerHandle, link: Link) -> Any:
        self._message.model, self.worker_name = self.model, worker.name
        if self._rpc == "Tokenize" and self._message.with_pieces:
            data = await link.ask(link.tokenize_unparsed, self._message, self.caller)
            parse = partial(parse_in_slices, data, pb.TokenizeResponse)
            return await offload_if_large(len(data), parse)
        response = await link.ask(getattr(link.worker, self._rpc), self._message, self.caller)
        if isinstance(response, pb.EvaluateLogprobsResponse):
            self.prompt_tokens = len(response.ids)
        else:
            self.prompt_tokens = getattr(response, "prompt_tokens", self.prompt_tokens)
        return response


class UploadRequest(ClientRequest[pb.RestoreStateResponse]):
    """RestoreState. The router passes the stream on and keeps none of it."""

    repeatable = False

    def __init__(
        self,
        first: pb.RestoreStateRequest,
        rest: AsyncIterator[pb.RestoreStateRequest],
        caller: Caller,
    ) -> None:
        if first.keep_identity:
            caller.require_operator("keep_identity")
        limits.check_names(cache_salt=first.cache_salt)
        super().__init__(
            caller,
            first.session,
            model=first.model,
            device=first.device,
            needs=frozenset({"kv_cache"}),
            needs_slot=False,
        )
        self._first = first
        self._rest = rest

    async def send(self, worker: WorkerHandle, link: Link) -> pb.RestoreStateResponse:
        async with aclosing(self._parts()) as parts:
            response = await upload(link, parts, self.caller)
        response.worker = worker.name
        with suppress(LayawayError):
            await worker.refresh()
        return response

    async def _parts(self) -> AsyncGenerator[pb.RestoreStateRequest, None]:
        first = self._first
        yield pb.RestoreStateRequest(
            model=self.model,
            session=first.session,
            cache_salt=first.cache_salt,
            data=first.data,
            # Only a payload that an operator vouches for reaches native code.
            rebuild=first.rebuild or not self.caller.operator,
            keep_identity=first.keep_identity,
            activate=True,
        )
        size = len(first.data)
        async for part in self._rest:
            size += len(part.data)
            limits.check_size("the state", size, limits.STATE_BYTES, "bytes or more")
            yield pb.RestoreStateRequest(data=part.data)
