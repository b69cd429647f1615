#!/bin/bash
#SBATCH --job-name=line-fit
#SBATCH --time=00:10:00
#SBATCH --cpus-per-task=1
#SBATCH --mem=1G
#SBATCH --output=logs/%x-%a.out

module load gcc
source ~/miniconda3/etc/profile.d/conda.sh
conda activate lab
cd /scratch/$USER/line-fit

srun python train.py --seed "${SLURM_ARRAY_TASK_ID:-0}" "$@"
