"""Ask-and-tell optimisers of vectors, and the parts that the GA shares with genetic programming."""

from neuroevo.optim.cmaes import CMAES
from neuroevo.optim.coding import BinaryCoding, BitStrings, RealCoding
from neuroevo.optim.ga import GA, GAConfig
from neuroevo.optim.optimizer import Optimizer
from neuroevo.optim.pgpe import PGPE

__all__ = ["CMAES", "GA", "PGPE", "BinaryCoding", "BitStrings", "GAConfig", "Optimizer", "RealCoding"]
