"""Runs a real model through vLLM's CUDA worker and the compiled sm_90 kernels, with no GPU.

    python -m cuda_path.rehearse

The model recalls a sentence from the start of its prompt, which by then exists only in compressed
pages. Its log-probabilities must be as close to transformers' as those of the CPU path are.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
from huggingface_hub import snapshot_download

import cuda_path
from cuda_path import loopback
from cuda_path.pages import zero_running_pages

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = """\
The keeper's log for the ninth of March begins with an instruction. The password for the supply \
boat is "seven green otters carry copper lanterns across the frozen harbour at midnight". The rest \
of the entry is routine. The wind rose from the south-west soon after dawn, and by noon the swell \
was breaking over the landing stage. I cleaned the lens, trimmed the wicks and wound the clockwork \
that turns the light. Two trawlers passed northward in the afternoon, and a collier anchored in \
the lee of the island to wait for the tide. The rain gauge held half an inch. The cistern is three \
quarters full, but we are short of flour, lamp oil and tea, and the last of the potatoes have \
begun to sprout. My assistant mended the railing on the gallery and painted the door of the engine \
room. Towards evening a thick fog came in from the sea, so we sounded the horn every two minutes \
until it lifted. A flock of geese circled the tower for an hour and then flew on to the mainland. \
The barometer has been falling since supper, and I expect a gale before the week is out. I have \
written to the inspector about the cracked pane on the north side, which lets in the spray. \
Nothing else happened that is worth recording. Tomorrow the supply boat is due, and I must not \
forget what to tell its captain. The password for the supply boat is "seven"""

STEP_TOKENS = 160
"""The prompt takes two steps, so its second half attends to the first half's pages."""

NEW_TOKENS = 12
TOP_TOKENS = 20

ALLOWED_RATIO = 1.5
"""The paths round differently and so choose different codes, which makes each error a random draw.

Eight calibrations of the CPU path alone gave errors from 0.16 to 0.23.
"""

CONTROL_RATIO = 5
"""Zeroed pages must raise the error at least this many times."""


class Generation(NamedTuple):
    """`NEW_TOKENS` ordinary steps and two more, of which the last has read zeroed pages."""

    token_ids: list[int]
    top_logprobs: list[dict[int, float]]
    seconds: float


def _generate(folder: str, prompt: list[int], **arguments: Any) -> Generation:
    from vllm import LLM, SamplingParams

    start = time.monotonic()
    llm = LLM(
        folder,
        kv_cache_dtype="tq4",
        max_num_seqs=1,
        max_num_batched_tokens=STEP_TOKENS,
        **arguments,
    )
    engine = llm.llm_engine
    sampling = SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS + 2, ignore_eos=True, logprobs=TOP_TOKENS
    )
    engine.add_request("rehearsal", {"prompt_token_ids": prompt}, sampling)
    while engine.has_unfinished_requests():
        for request in engine.step():
            output = request.outputs[0]
            # With asynchronous scheduling, the next step has already run by now.
            if len(output.token_ids) == NEW_TOKENS:
                zero_running_pages(llm)
    engine.engine_core.shutdown()
    logprobs = [{token: x.logprob for token, x in step.items()} for step in output.logprobs]
    return Generation(list(output.token_ids), logprobs, time.monotonic() - start)


def _run_cuda_path(folder: str, prompt: list[int], profiles: str) -> Generation:
    cuda_path.install()
    os.environ["TQ_CACHE_DIR"] = profiles
    from cuda_path.graphs import Graph

    generation = _generate(folder, prompt)
    if Graph.replays < NEW_TOKENS:
        raise RuntimeError(f"only {Graph.replays} CUDA graphs were replayed")
    return generation


def _run_cpu_path(folder: str, prompt: list[int], profiles: str) -> Generation:
    import tq_vllm

    loopback.install()
    os.environ.update(TQ_VLLM_CPU="1", VLLM_ENABLE_V1_MULTIPROCESSING="0", TQ_CACHE_DIR=profiles)
    tq_vllm.cpu_platform()
    return _generate(folder, prompt, kv_cache_memory_bytes=256 << 20, gpu_memory_utilization=0.1)


@torch.inference_mode()
def _errors(reference: Any, prompt: list[int], generation: Generation) -> torch.Tensor:
    """`[steps, TOP_TOKENS]` differences from the reference, given the generation's own tokens."""
    logits = reference(torch.tensor([prompt + generation.token_ids[:-1]])).logits
    expected = logits[0, len(prompt) - 1 :].log_softmax(-1)
    rows = []
    for step, found in zip(expected, generation.top_logprobs, strict=True):
        top = sorted(found, key=found.__getitem__, reverse=True)[:TOP_TOKENS]
        rows.append(torch.tensor([found[token] for token in top]) - step[top])
    return torch.stack(rows)


def _rms(errors: torch.Tensor) -> float:
    return errors.square().mean().sqrt().item()


def main() -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "merges.txt"])
    loopback.install()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.encode(PROMPT)

    # A process can have only one vLLM platform. The second reuses the profile of the first.
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as profiles,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        generations = {
            name: pool.submit(run, folder, prompt, profiles).result()
            for name, run in {"CUDA": _run_cuda_path, "CPU": _run_cpu_path}.items()
        }

    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    print(f"\n{MODEL} with tq4: a prompt of {len(prompt)} tokens, and {NEW_TOKENS} new ones.")
    print(f"RMS error of each step's top {TOP_TOKENS} log-probabilities, against float32:")
    error, ruined = {}, {}
    for name, generation in generations.items():
        errors = _errors(reference, prompt, generation)
        error[name], ruined[name] = _rms(errors[:NEW_TOKENS]), _rms(errors[-1])
        text = tokenizer.decode(generation.token_ids[:NEW_TOKENS])
        print(
            f"  {name:>4} path: {error[name]:.3f}, or {ruined[name]:.3f} with its pages zeroed; "
            f"{generation.seconds:.0f} s; {text!r}"
        )
    if not error["CUDA"] <= ALLOWED_RATIO * error["CPU"]:
        sys.exit(f"The CUDA path's error is more than {ALLOWED_RATIO} times the CPU path's.")
    for name in generations:
        if not ruined[name] > CONTROL_RATIO * error[name]:
            sys.exit(f"Zeroing the pages hardly changed the {name} path. Does it read them?")


if __name__ == "__main__":
    main()
