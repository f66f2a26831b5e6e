"""Whatever can become a stage: evolved nets, their ensembles, other families, rivals and the user's own."""
