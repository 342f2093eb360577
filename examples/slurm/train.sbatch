#!/bin/bash
# Trains an experiment with one task per GPU, through time limits and preemption.
#
#     source .venv/bin/activate
#     sbatch examples/slurm/train.sbatch experiment.yaml [--set a.b=value]...
#
# The project, the environment and runs/ must be on a file system that all nodes share.

#SBATCH --job-name=harness
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
# Each rank picks its own. With --gpus-per-task, NCCL could not see a rank's neighbours' GPUs.
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
# Two minutes before the time limit, ask the ranks to checkpoint and exit.
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

set -u
: "${1:?usage: sbatch train.sbatch EXPERIMENT.yaml [flags of harness run]}"

# A requeued job keeps its number, so this one command both starts the run and resumes it.
# --wait ends the other tasks if one dies, but leaves rank 0 time to finish the run's record.
srun --wait=30 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    harness run "$@" \
    --set resources.slots_per_trial="$SLURM_NTASKS" \
    --output "runs/slurm-$SLURM_JOB_ID" --resume
status=$?

# 130 means that a signal stopped the run, with a checkpoint.
if [ "$status" -eq 130 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
