#!/bin/bash
# Each node is one replica. Submit from the project's root, with a folder or bucket that all nodes reach:
#     CHECKPOINTS=s3://bucket/run sbatch examples/slurm.sbatch [more LightningCLI options]
#SBATCH --job-name=diloco
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Seconds of notice before the time limit. The log says how many a run needs, under "lead time".
#SBATCH --signal=USR1@300
set -euo pipefail

# A USR1 that comes before `fit` has installed its handler must not kill the job for good.
# CSVLogger empties a version's folder when it starts, so each start logs into its own.
srun --kill-on-bad-exit=0 bash -c 'trap "" USR1; exec "$@"' -- \
    python -m examples.cli fit --config examples/slurm.yaml \
    --trainer.num_nodes="$SLURM_NNODES" \
    --trainer.devices="$SLURM_NTASKS_PER_NODE" \
    --trainer.callbacks.init_args.dirpath="${CHECKPOINTS:?Set CHECKPOINTS to a shared folder or an s3:// URL}" \
    --trainer.logger.init_args.name="job-$SLURM_JOB_ID" \
    --trainer.logger.init_args.version="${SLURM_RESTART_COUNT:-0}" \
    "$@"
