"""Compiled kernels, in numba for CPUs and in Triton for GPUs.

`program` turns a cascade's evolved stages into flat tables, and `cpu` and `cuda` run those tables. `vnni`
runs 8-bit convolutions, `descent` trains sparse nets, and `bag` computes the features of token sequences.
"""
