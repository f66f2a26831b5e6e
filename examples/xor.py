"""XOR: evolve a net for a loss of your own, then draw it and export it.

python xor.py
"""

import torch

import neuroevo

x = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]])
y = torch.tensor([[0.0], [1], [1], [0]])
search = neuroevo.Evolution(n_inputs=2, n_outputs=1)
while search.best_loss > 0.01:
    nets = search.ask()
    search.tell((nets(x) - y).square().sum((1, 2)))

print(f"After {search.evaluations} evaluations: {search.best(x).round().int().flatten().tolist()}")
search.best.draw("xor.svg", names=["a", "b", "a xor b"])
neuroevo.export(search.best, "xor.onnx")
neuroevo.export(search.best, "xor.c")
