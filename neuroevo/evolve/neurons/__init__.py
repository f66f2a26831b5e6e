"""SANE and ESP, whose populations are of hidden neurons."""
