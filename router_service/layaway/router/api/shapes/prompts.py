"""A request to continue one or several prompts, with no chat template."""

from collections.abc import Sequence

from layaway.router.api.shapes.options import GenerationBody, check_copies
from layaway.shared import limits
from layaway.shared.runtime.offload import extend
from layaway.v1 import generation_pb2 as pb

RawPrompt = str | list[int] | pb.Infill


class PromptBody(GenerationBody):
    unsupported = {
        **GenerationBody.unsupported,
        "tools": ([],),
        "chat_template_kwargs": ({},),
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
    }

    def to_requests(
        self, prompts: Sequence[RawPrompt], top_logprobs: int | None
    ) -> list[pb.GenerateRequest]:
        """`n` for each prompt, in order."""
        count = len(prompts) * self.n
        limits.check_size("prompt times n", count, limits.BATCH_REQUESTS, "choices")
        check_copies(self.to_request(top_logprobs).ByteSize() * count)
        sizes = (each.ByteSize() if isinstance(each, pb.Infill) else len(each) for each in prompts)
        check_copies(sum(sizes) * self.n)
        requests = []
        for prompt in prompts:
            request = self.to_request(top_logprobs)
            if isinstance(prompt, pb.Infill):
                request.infill.CopyFrom(prompt)
            elif isinstance(prompt, str):
                request.prompt = prompt
            else:
                extend(request.token_ids, prompt)
            requests += self.choices(request)
        return requests
