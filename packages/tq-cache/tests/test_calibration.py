import time
from concurrent.futures import ThreadPoolExecutor

import torch
from filelock import FileLock

from tq_cache.capture.calibration import cached_profile
from tq_cache.capture.identity import Identity
from tq_cache.capture.recorder import OutputMap
from tq_cache.capture.sample import calibration_sample
from tq_cache.layer import LayerShape, LayerSpec
from tq_kernels import Scoring

LAYER = LayerSpec(0, 0, LayerShape(1, 1, 16, 16))


def test_engines_that_start_together_calibrate_once(tmp_path, monkeypatch):
    monkeypatch.setenv("TQ_CACHE_DIR", str(tmp_path / "not yet made"))
    sample, passes = calibration_sample(None, 10, 1024), []

    def run(ids, positions, recorder):
        passes.append(time.sleep(0.1))
        recorder.attend(LAYER, Scoring(1.0), OutputMap(), *torch.randn(3, 2, 1, 64, 16))

    def start(_):
        return cached_profile(Identity("weights", {}), sample, run, torch.device("cpu"))[1]

    with ThreadPoolExecutor(3) as pool:
        origins = sorted(origin.split()[0] for origin in pool.map(start, range(3)))
    assert origins == ["calibrated,", "read", "read"]
    assert len(passes) == len(sample.ids)


def test_the_wait_for_another_process_is_announced_and_ends(profiles, monkeypatch, caplog):
    def start():
        return cached_profile(Identity("weights", {}), sample, run, torch.device("cpu"))[1]

    def run(ids, positions, recorder):
        recorder.attend(LAYER, Scoring(1.0), OutputMap(), *torch.randn(3, 2, 1, 64, 16))

    sample = calibration_sample(None, 10, 1024)
    start()
    next(profiles.glob("*.safetensors")).unlink()
    (lock,) = profiles.glob(".*.lock")
    monkeypatch.setattr("tq_cache.capture.calibration._SILENT_WAIT_SECONDS", 0.01)
    monkeypatch.setattr("tq_cache.capture.calibration._MAX_WAIT_SECONDS", 0.1)
    with FileLock(lock):
        assert start().startswith("calibrated, and saved")
    assert f"another process, which holds {lock}" in caplog.text
