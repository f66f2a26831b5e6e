#!/bin/sh
# A policy for the environment in docking.py. Run it in this folder.
set -eu
neuroevo run task=gym task.env=docking:Docking-v0 task.steps=1e6 run_dir=outputs/docking
