"""Calibration: runs a sample through the model, and records each head's statistics as a profile."""
