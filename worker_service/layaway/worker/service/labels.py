"""Whose state a call means."""

from layaway.shared import limits, marks
from layaway.worker.cache.conversation import Label


def label_for(tenant: str, cache_salt: str, session: str, published: tuple[int, ...] = ()) -> Label:
    limits.check_size("session", len(session), limits.NAME_CHARACTERS, "characters")
    named = marks.session_hash(tenant, session) if session else None
    return Label(tenant, marks.scope_of(tenant, cache_salt), named, published)
