"""Ask/tell optimisers, and the adaptation rules that the GA and GP share."""
