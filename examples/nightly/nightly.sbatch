#!/bin/bash
# Runs a night on a node of its own. Submit it from the folder that is to hold the history, by
# hand or from scrontab, with your partition and devices:
#
#   sbatch --partition=test --gpus=2 nightly.sbatch --target gpu --require-hardware
#
#SBATCH --job-name=truestep-nightly
#SBATCH --nodes=1
#SBATCH --exclusive
#SBATCH --dependency=singleton
#SBATCH --time=04:00:00
#SBATCH --output=truestep-nightly-%j.log
#SBATCH --mail-type=FAIL
# Five minutes before the time limit truestep is told to stop, and records the night as broken.
#SBATCH --signal=B:TERM@300

exec "${TRUESTEP:-truestep}" nightly --markdown summary.md "$@"
