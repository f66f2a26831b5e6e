#!/bin/sh
# Image folders, and a network that you have already trained. Run it in a copy of this folder.
set -eu
short="tuner.steps=40 tuner.polish=15"  # leave these out for a full search

python make_data.py images
neuroevo run task=image_folder task.path=data/shapes task.held_out=data/unseen \
    fallback=custom fallback.model._target_=shapes.Net fallback.weights=data/net.pt \
    fallback.transform._target_=shapes.normalise 'fallback.classes=[ring,cross,bar]' \
    max_added_error=0.03 run_dir=outputs/images $short
neuroevo predict run_dir=outputs/images input=data/unseen/ring output=outputs/rings.csv trust_code=true
