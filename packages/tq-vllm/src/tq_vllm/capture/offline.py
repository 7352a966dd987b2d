"""Makes a profile ahead of time, with the engine that a command line would start."""

from pathlib import Path

from vllm import EngineArgs, LLMEngine
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tq_cache import PRESETS
from tq_vllm.capture.calibration import TEXT_KEY


def save_profile(model: str, flags: list[str], path: Path, text: str | None = None) -> None:
    """Saves a profile that fits any engine that `vllm serve` starts with these `flags`.

    `text` is a sample of the user's inputs, to calibrate on beside the bundled text.
    """
    parser = make_arg_parser(FlexibleArgumentParser(prog="vllm serve"))
    arguments = EngineArgs.from_cli_args(parser.parse_args([*flags, f"--model={model}"]))
    arguments.enforce_eager = True
    if arguments.kv_cache_dtype not in PRESETS:
        arguments.kv_cache_dtype = "tq4"
    # A profile suits every option, and the one that the flags name may not exist yet.
    arguments.additional_config = {**arguments.additional_config, "turboquant": {}}
    if text is not None:
        arguments.additional_config[TEXT_KEY] = text
    engine = LLMEngine.from_engine_args(arguments)
    try:
        engine.collective_rpc("turboquant_save_profile", args=(str(path.absolute()),))
    finally:
        engine.engine_core.shutdown()
