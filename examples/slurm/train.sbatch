#!/usr/bin/env bash
# A training that outlives its time limit and preemption:  sbatch train.sbatch DATA --task masked_lm [FLAGS]
# Give --save-dir a folder that all nodes share.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Five minutes before the limit, every rank gets SIGUSR1, on which lmkit saves and exits with 138.
#SBATCH --signal=USR1@300

srun lmkit-train "$@"
status=$?

# 1 is a run that could not go on, such as one that lost a node. It gets a few tries; a mistake (2) gets none.
if [[ $status == 138 ]] || [[ ($status == 1 || $status == 137) && ${SLURM_RESTART_COUNT:-0} -lt ${MAX_RESTARTS:-20} ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
