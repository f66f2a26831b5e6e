"""Reading a task's data, splitting it into parts, and preparing its rows for the models.

A *row* is one input, with its label if it has one. A *cluster* is a set of rows that count as one piece of
evidence: duplicates, near-duplicates, or the rows of one group.

- Reading: `datasets` turns PyTorch datasets into a `task.Task`. `tables` and `texts` read files.
- Holding inputs: `log` holds them in one tensor, or fetches them a batch at a time.
- Splitting: `splitter` divides a task into the four parts that `splits` defines.
- Preparing: `featurizer`, `pooling` and `augment` make what the evolved nets read.
"""
