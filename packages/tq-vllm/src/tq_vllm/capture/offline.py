"""Makes a profile ahead of time, with the engine that a command line would start."""

from pathlib import Path

from vllm import EngineArgs, LLMEngine
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tq_cache import PRESETS


def save_profile(model: str, flags: list[str], path: Path) -> None:
    """`flags` are those of `vllm serve`. The profile fits engines that load the model alike."""
    parser = make_arg_parser(FlexibleArgumentParser(prog="vllm serve"))
    arguments = EngineArgs.from_cli_args(parser.parse_args(flags))
    arguments.model, arguments.enforce_eager = model, True
    if arguments.kv_cache_dtype not in PRESETS:
        arguments.kv_cache_dtype = "tq4"
    # A profile suits every option, and the one that the flags name may not exist yet.
    arguments.additional_config = {**arguments.additional_config, "turboquant": {}}
    engine = LLMEngine.from_engine_args(arguments)
    try:
        engine.collective_rpc("turboquant_save_profile", args=(str(path.absolute()),))
    finally:
        engine.engine_core.shutdown()
