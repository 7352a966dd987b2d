"""Makes vLLM read a prompt in the same steps as the transformers engine."""

from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler

from tq_eval.engines.base import QUESTION_CHUNK, step_size


class SteppingScheduler(Scheduler):
    """Limits each step of a lone request, whose `extra_args` give the length of its context."""

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        # A new request may start from a prefix hit, anywhere, so its first step is a short one.
        budget = QUESTION_CHUNK
        for request in self.running:
            context = request.sampling_params.extra_args["context"]
            budget = step_size(request.num_computed_tokens, context)
        config = self.scheduler_config
        limit = config.max_num_scheduled_tokens or config.max_num_batched_tokens
        self.max_num_scheduled_tokens = min(budget, limit)
        return super().schedule(*args, **kwargs)
