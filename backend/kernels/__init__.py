"""Attention, matrix products, compiling and CUDA graphs: the code that is tuned to a device."""
