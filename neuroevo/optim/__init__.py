"""Ask/tell optimisers, and the adaptation rules that the GA and GP share."""

from neuroevo.optim.bit_coding import BinaryCoding, BitStrings
from neuroevo.optim.cmaes import CMAES
from neuroevo.optim.ga import GA, GAConfig
from neuroevo.optim.real_coding import RealCoding

__all__ = ["CMAES", "GA", "BinaryCoding", "BitStrings", "GAConfig", "RealCoding"]
