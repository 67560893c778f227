#!/bin/sh
# Run the demo on two ranks in separate network namespaces, as on two machines. Needs root and
# iproute2. The namespaces are joined to each other and to nothing else.
set -eu
python=${PYTHON:-.venv/bin/python}
name=keyrow$$
trap 'ip netns delete $name-0; ip netns delete $name-1' EXIT

ip netns add "$name-0"
ip netns add "$name-1"
ip link add wire netns "$name-0" type veth peer name wire netns "$name-1"
for rank in 0 1; do
    ip -n "$name-$rank" address add "192.0.2.$((rank + 1))/24" dev wire
    ip -n "$name-$rank" link set wire up
    ip -n "$name-$rank" link set lo up
done

run_rank() {
    rank=$1
    shift
    ip netns exec "$name-$rank" env RANK="$rank" WORLD_SIZE=2 MASTER_ADDR=192.0.2.1 \
        MASTER_PORT=29500 GLOO_SOCKET_IFNAME=wire KEYROW_SHARED_MEMORY=0 OMP_NUM_THREADS=1 \
        "$python" -m keyrow demo "$@"
}

run_rank 1 "$@" &
run_rank 0 "$@"
wait $!
echo "Bytes that rank 0 sent: $(ip netns exec "$name-0" cat /sys/class/net/wire/statistics/tx_bytes)"
