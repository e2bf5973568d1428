#!/bin/bash
# Usage: sbatch examples/slurm.sbatch DATA RUN, from the checkout. Both directories must be on a shared disk.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --signal=TERM@120

export HF_HUB_OFFLINE=1                 # fetch the encoders first: docs/offline.md
export VITIMM_CACHE="$PWD/runs/cache"   # shared, so that each stay is loaded once
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# The job is signalled 120 s before its end. By default torchrun would allow only 30 s to write the checkpoint.
srun --kill-on-bad-exit .venv/bin/torchrun --nnodes "$SLURM_NNODES" --nproc-per-node gpu --shutdown-timeout 115 \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_node:29500" \
    -m vitimm_core train --data "$1" --out "$2" --resume \
    --modality clinical --modality medications --modality ecg --modality cxr
