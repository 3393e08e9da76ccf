#!/bin/bash
# Each node is a site of one run, so the job survives the loss of a node. A later job with the same RUN joins in.
# Submit from the project's root, with a folder or bucket that all nodes reach:
#     RUN=s3://bucket/run sbatch examples/sites.sbatch [more LightningCLI options]
#SBATCH --job-name=diloco-sites
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@300
set -euo pipefail
: "${RUN:?Set RUN to a shared folder or an s3:// URL}"

# One step a node, because the ranks of a step die together. They meet on their own node, at a port of their own.
steps=()
for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
    MASTER_ADDR=127.0.0.1 MASTER_PORT=$((20000 + (64 * SLURM_JOB_ID + ${#steps[@]}) % 10000)) \
        srun --no-kill --nodes=1 --nodelist="$node" --ntasks="$SLURM_NTASKS_PER_NODE" \
        --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 bash -c 'trap "" USR1; exec "$@"' -- \
        python -m examples.cli fit --config examples/sites.yaml \
        --trainer.devices="$SLURM_NTASKS_PER_NODE" \
        --trainer.strategy.init_args.exchange.init_args.url="$RUN/store" \
        --trainer.callbacks.init_args.dirpath="$RUN/checkpoints" \
        --trainer.logger.init_args.name="job-$SLURM_JOB_ID-$node" \
        --trainer.logger.init_args.version="${SLURM_RESTART_COUNT:-0}" \
        "$@" &
    steps+=($!)
done

# The job has succeeded if any of its sites has.
status=1
for step in "${steps[@]}"; do
    if wait "$step"; then status=0; fi
done
exit "$status"
