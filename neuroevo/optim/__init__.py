"""Ask/tell optimisers, and the adaptation rules that the GA and GP share."""

from neuroevo.optim.cmaes import CMAES
from neuroevo.optim.coding import BinaryCoding, BitStrings, RealCoding
from neuroevo.optim.ga import GA, GAConfig

__all__ = ["CMAES", "GA", "BinaryCoding", "BitStrings", "GAConfig", "RealCoding"]
