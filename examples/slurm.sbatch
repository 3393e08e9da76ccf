#!/bin/bash
# Each node is one replica. Submit from the project's root, with a folder or bucket that all nodes reach:
#     CHECKPOINTS=s3://bucket/run sbatch examples/slurm.sbatch [more LightningCLI options]
#SBATCH --job-name=diloco
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Seconds of notice before the time limit. The log says how many a run needs, under "lead time".
#SBATCH --signal=USR1@300
set -euo pipefail

# A USR1 that comes before `fit` has installed its handler must not kill the job for good.
# When a rank fails, srun ends the others, which would otherwise hold the nodes while they wait for it.
# CSVLogger empties a version's folder when it starts, so each start logs into its own.
status=0
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 bash -c 'trap "" USR1; exec "$@"' -- \
    python -m examples.cli fit --config examples/slurm.yaml \
    --trainer.num_nodes="$SLURM_NNODES" \
    --trainer.devices="$SLURM_NTASKS_PER_NODE" \
    --trainer.callbacks.init_args.dirpath="${CHECKPOINTS:?Set CHECKPOINTS to a shared folder or an s3:// URL}" \
    --trainer.logger.init_args.name="job-$SLURM_JOB_ID" \
    --trainer.logger.init_args.version="${SLURM_RESTART_COUNT:-0}" \
    "$@" || status=$?

# The ranks requeue the job themselves, unless they lack SLURM's commands, as in a container, or had not started yet.
# They exit with 138 after USR1, and with 143 after TERM, which calls for a requeue only if it was a pre-emption.
case "$status $(squeue --noheader --jobs="$SLURM_JOB_ID" --Format='State:|,PreemptTime:')" in
    "138 RUNNING|"* | "143 RUNNING|"[0-9]*) scontrol requeue "$SLURM_JOB_ID" ;;
esac
exit "$status"
