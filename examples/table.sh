#!/bin/sh
# A table, described in a task file of your own. Run it in a copy of this folder.
set -eu
short="search.generations=3 search.restarts=1"  # leave these out for a full search

python make_data.py table
neuroevo inspect task=table task.path=data/customers.csv task.target=churn 'task.ignore=[comment]'
neuroevo run task=customers.yaml run_dir=outputs/table $short
neuroevo predict run_dir=outputs/table input=data/new_customers.csv output=outputs/churn.csv
