"""NEAT (Stanley and Miikkulainen), with the whole population stored in flat arrays."""
