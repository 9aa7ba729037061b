"""Everything between a request and its output, except running the model."""

from layaway.worker.reply import wire
from layaway.worker.reply.factory import ReplyFactory
from layaway.worker.reply.reply import FinishReason, Output, Reply
from layaway.worker.reply.request import Request
from layaway.worker.text.prompts import Prompt

__all__ = ["FinishReason", "Output", "Prompt", "Reply", "ReplyFactory", "Request", "wire"]
