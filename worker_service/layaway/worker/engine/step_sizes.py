"""How many prompt tokens a step may take while replies are streaming."""

from collections.abc import Sequence

from layaway.worker.engine.job import EngineJob
from layaway.worker.engine.speed import SpeedModel

STEP_SECONDS = 0.1
_MIN_TOKENS = 8


class StepSizer:
    """Keeps shared steps near `STEP_SECONDS`, unless the size is `fixed`.

    A token costs more the further it is into its prompt, which the speed model may have yet to
    learn. So each job starts from half of that model's guess, and then follows its own steps' time.
    """

    def __init__(self, speed: SpeedModel, fixed: int | None) -> None:
        self._speed = speed
        self._fixed = fixed

    def tokens(self, job: EngineJob) -> int:
        token = self._speed.prefill_token + job.computed * self._speed.prefill_context
        guess = self._seconds(replies=1) / 2 / token
        return self._fixed or job.shared_step_tokens or max(int(guess), _MIN_TOKENS)

    def observe(self, jobs: Sequence[EngineJob], tokens: int, replies: int, seconds: float) -> None:
        """These jobs had so many prompt tokens in a step, beside one token for each reply."""
        target = self._seconds(replies)
        for job in jobs:
            if seconds > target:
                size = tokens * target / seconds
            else:  # A step that was cut short is no reason to shrink the next.
                size = max(self.tokens(job), tokens * target / max(seconds, target / 2))
            job.shared_step_tokens = max(int(size), _MIN_TOKENS)

    def _seconds(self, replies: int) -> float:
        """Where the replies alone take most of that time, prompts still get half of each step."""
        return max(STEP_SECONDS, 2 * self._speed.predict(max(replies, 1)))
