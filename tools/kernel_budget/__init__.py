"""Compiles the Triton kernels for absent GPUs, and estimates a whole step from the machine code."""
