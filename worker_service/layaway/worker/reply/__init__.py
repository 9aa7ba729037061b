"""Everything between a request and its output, except running the model."""

from layaway.worker.reply import wire
from layaway.worker.reply.replies import Replies
from layaway.worker.reply.reply import FinishReason, Output, Reply
from layaway.worker.reply.request import Request
from layaway.worker.text.prompts import Prompt

__all__ = ["FinishReason", "Output", "Prompt", "Replies", "Reply", "Request", "wire"]
