#!/usr/bin/env bash
# A single-node Slurm on loopback, for trying sweep.py --slurm. Run it as root; it stays until Ctrl-C.
# It needs Debian's slurmctld, slurmd, slurm-client and munge, and keeps everything in the given folder.
set -euo pipefail
mkdir -p "${1:?usage: one_node_slurm.sh FOLDER}"/{state,spool}
folder=$(realpath "$1") host=$(hostname -s)
export SLURM_CONF="$folder/slurm.conf"
cat >"$SLURM_CONF" <<CONF
ClusterName=local
SlurmctldHost=$host(127.0.0.1)
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket=$folder/munge.socket
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
MpiDefault=none
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=$host NodeAddr=127.0.0.1 CPUs=$(nproc)
PartitionName=main Nodes=ALL Default=YES
PartitionName=urgent Nodes=ALL PriorityTier=2
CONF
trap 'kill $(jobs -p)' EXIT
[ -f "$folder/munge.key" ] || mungekey --keyfile "$folder/munge.key"
munged --foreground --force --key-file "$folder/munge.key" --socket "$folder/munge.socket" \
  --pid-file "$folder/munge.pid" --seed-file "$folder/munge.seed" &
sleep 1
slurmctld -D &
slurmd -D &
wait
