#!/bin/bash
# WikiText-103 on two nodes of eight GPUs. Submit from the checkout: sbatch examples/train.sbatch
# Five minutes before the time limit every rank gets SIGUSR1; they save and exit with 75, and the
# job queues itself again and runs this same line.
#SBATCH --job-name=lstm-lm
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR

srun .venv/bin/python run.py --config_file=lstm-wkt103-mixed --mode=train_eval --use_horovod=True \
  --batch_size_per_gpu=112 --logdir="runs/wkt103-$SLURM_JOB_ID" --continue_learning=auto --enable_logs
status=$?

if [ "$status" = 75 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
