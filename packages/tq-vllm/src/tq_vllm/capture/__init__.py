"""Calibration: measures the keys and values of the model that vLLM has loaded."""
