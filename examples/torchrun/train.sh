#!/usr/bin/env bash
# Train under torchrun, and restart only after failures where that may help. Run it on every machine:
#   train.sh --nnodes 2 --rdzv-backend c10d --rdzv-endpoint HOST:29400 -- DATA --task masked_lm [FLAGS]
# The arguments before -- go to torchrun, and the rest to lmkit-train.

options=()
while [[ $# -gt 0 && $1 != -- ]]; do
    options+=("$1")
    shift
done
if [[ $# -eq 0 ]]; then
    echo "usage: $0 [TORCHRUN OPTIONS] -- DATA [LMKIT FLAGS]" >&2
    exit 2
fi
shift

# gloo listens on the address of the host name. If that is a loopback address, no other machine can connect.
if [[ -z ${GLOO_SOCKET_IFNAME:-} && $(getent hosts "$HOSTNAME") =~ ^(127\.|::1) ]]; then
    if [[ $(ip route show default) =~ dev\ ([^[:space:]]+) ]]; then
        export GLOO_SOCKET_IFNAME=${BASH_REMATCH[1]}
        echo "$HOSTNAME is a loopback address, so gloo uses $GLOO_SOCKET_IFNAME (GLOO_SOCKET_IFNAME)." >&2
    fi
fi
# Without this, torchrun cannot take in a machine that replaces a lost one.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
# After a signal to torchrun itself, the ranks get this many seconds to save. The default is 30.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}

# rank.sh leaves its process id and its exit status in this folder.
state=$(mktemp -d) || exit 1
trap 'rm -r "$state"' EXIT

# With -m, torchrun gets a process group of its own, so Ctrl-C reaches only this script.
set -m
torchrun --nproc-per-node gpu --max-restarts 9 --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
    "${options[@]}" --no-python bash "$(dirname "$0")/rank.sh" "$state" "$@" < /dev/null &
torchrun=$!
set +m

# Send a signal straight to the ranks. They take the time that the save needs, and all machines end in order.
shopt -s nullglob
stop() {
    echo $((128 + $(kill -l "$1"))) > "$state/stop"
    local running=("$state"/pid.*)
    if [[ ${#running[@]} -eq 0 ]]; then
        kill -s TERM "$torchrun"
    fi
    for file in "${running[@]}"; do
        kill -s "$1" -- "-$(< "$file")"
    done
}
for name in INT TERM HUP USR1; do
    trap "stop $name" "$name"
done

# A signal interrupts `wait`.
while true; do
    wait "$torchrun"
    status=$?
    kill -0 "$torchrun" 2> /dev/null || break
done

recorded=("$state"/status.*)
if [[ $status == 0 && ${#recorded[@]} -gt 0 ]]; then
    status=$(sort -n "${recorded[@]}" | tail -n 1)
elif [[ -e $state/stop ]]; then
    status=$(< "$state/stop")
fi
exit "$status"
