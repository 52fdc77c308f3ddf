#!/usr/bin/env bash
# Runs one rank. train.sh has torchrun start it as:  rank.sh STATE_FOLDER DATA [FLAGS]
# torchrun restarts after every status but 0. So a status that must end the job goes into a file, and torchrun sees 0.

state=$1
shift

# Signals come to the whole process group. lmkit-train acts on them, and this shell waits for it.
trap : INT TERM HUP USR1
rm -f "$state/status.$LOCAL_RANK"
echo $$ > "$state/pid.$LOCAL_RANK"
if [[ -e $state/stop ]]; then
    status=$(< "$state/stop")
else
    lmkit-train "$@"
    status=$?
fi
rm "$state/pid.$LOCAL_RANK"

# 2 is a mistake. The others are stops by SIGHUP, SIGINT, SIGUSR1, SIGPIPE, SIGTERM and SIGXCPU.
if [[ $status =~ ^(2|129|130|138|141|143|152)$ || -e $state/stop ]]; then
    echo "$status" > "$state/status.$LOCAL_RANK"
    exit 0
fi
exit "$status"
