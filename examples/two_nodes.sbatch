#!/bin/bash
#SBATCH --job-name=moeferry
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=20
set -euo pipefail

# Each node: are the drivers, the RDMA devices and GPUDirect there?
srun --ntasks=2 --ntasks-per-node=1 --label moeferry doctor node --require gpu --require rdma

# A rank for each GPU.
NCCL_DEBUG=INFO NCCL_DEBUG_FILE="nccl-$SLURM_JOB_ID.%h.%p.log" srun moeferry selftest --device cuda
srun moeferry bench --device cuda --save-json bench.json --html bench.html

# Which network really carried the selftest's rows?
moeferry doctor log "nccl-$SLURM_JOB_ID".*.log
