"""Energy per sample, by a model. Horowitz's figures for 45 nm, in joules."""

from typing import Any

MULTIPLY, ADD, READ = 3.7e-12, 0.9e-12, 5e-12
DENSE_MAC = MULTIPLY + ADD + READ  # the read is the weight's
SPARSE_MAC = DENSE_MAC + READ  # an edge also reads an index


def modelled_energy(sparse_macs: float, dense_macs: float, fallback_macs: int | None) -> dict[str, Any]:
    """The first two are the cascade's mean MACs per sample, in its stages and in its fallback."""
    return {
        "source": "model",
        "cascade_joules": sparse_macs * SPARSE_MAC + dense_macs * DENSE_MAC,
        "fallback_joules": fallback_macs * DENSE_MAC if fallback_macs else None,
    }
