#!/bin/sh
# A Dataset from shapes.py, in front of a CNN that is trained once. Run it in a copy of this folder.
set -eu
short="tuner.steps=40 tuner.polish=15"  # leave these out for a full search
task="task=torch task.dataset._target_=shapes.Shapes task.dataset.rows=1500"

neuroevo run $task max_added_error=0.03 fallback.epochs=4 run_dir=outputs/first $short
neuroevo run $task max_added_error=0.02 fallback.reuse=outputs/first run_dir=outputs/second $short
