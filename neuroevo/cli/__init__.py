"""The `neuroevo` command line. It is the only package that uses Hydra."""
