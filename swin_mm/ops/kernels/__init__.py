"""Triton kernels and their launchers. Image sizes are run-time arguments, so none recompiles."""
