"""The designers SANE and ESP, which evolve single hidden neurons and combine them into nets."""
