#!/usr/bin/env bash
# Train under SLURM, and resume after the time limit or a preemption:
#   sbatch train.sbatch DATA --task masked_lm [FLAGS]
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

# When a rank fails, the first rank saves the last whole update. srun must not kill it at once, as many clusters
# have it do, and must not wait for ever for a rank that is frozen.
export SLURM_KILL_BAD_EXIT=0 SLURM_WAIT=600
# Some versions of srun do not inherit --cpus-per-task.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}

srun lmkit-train "$@"
status=$?

case $status in
    138)
        scontrol requeue "$SLURM_JOB_ID"
        ;;
    # A restart may help after these: a lost rank or node (1), an abort by NCCL's watchdog (134), a killed rank (137).
    # It would not help after a mistake in the command or in the network's settings (2).
    1 | 134 | 137)
        if [[ ${SLURM_RESTART_COUNT:-0} -lt ${MAX_RESTARTS:-20} ]]; then
            scontrol requeue "$SLURM_JOB_ID"
        fi
        ;;
esac
exit $status
