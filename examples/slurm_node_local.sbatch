#!/usr/bin/env bash
#SBATCH --job-name=sharded-ckpt-example
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --time=00:10:00
#SBATCH --requeue

# Checkpoints on each node's own disk, with no shared file system for them.
# NOT RUN ON A CLUSTER: the tests check only the shell syntax and the command that srun is given.
#
#     sbatch examples/slurm_node_local.sbatch
#
# Submit it again to resume. The nodes may come in any order and number, but all except one of those that saved must be
# among them: ask for them with `sbatch --nodelist`. A job that gets none of them finds nothing, and starts afresh.

set -euo pipefail

# The same path on every node. It must outlive the job, and many sites wipe $TMPDIR when one ends.
folder="${LOCAL_DISK:-/local}/$USER/$SLURM_JOB_NAME"

# Each file is kept on two nodes, so one may be lost. The plugin takes from here what the script does not set.
export SHARDED_CKPT="replicas=2"

# Copies travel over gloo. If it picks the wrong network interface, name the right one:
# export GLOO_SOCKET_IFNAME=ib0

srun python examples/lightning_fsdp.py "$folder" --nodes "$SLURM_JOB_NUM_NODES" --devices "$SLURM_NTASKS_PER_NODE"
