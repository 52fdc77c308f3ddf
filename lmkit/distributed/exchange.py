"""Gathers the ranks' small messages of an update in one collective, where `Group.gather` needs two."""

import pickle
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist

from lmkit.distributed.group import Group

T = TypeVar("T")

_MESSAGE_BYTES = 2048  # for each rank; an update's report with 40 metrics fits


def exchange(group: Group, value: T) -> list[T]:
    """Return the list of all ranks' values, on every rank, with a single all-gather if they are small.

    If any value pickles to more than 2 KiB, this falls back to the slower `Group.gather`.
    """
    if group.size == 1:
        return [value]
    message = pickle.dumps(value)
    sent = np.zeros(_MESSAGE_BYTES, np.uint8)  # stays empty if the message does not fit
    if len(message) <= _MESSAGE_BYTES:
        sent[: len(message)] = np.frombuffer(message, np.uint8)
    received = [torch.empty(_MESSAGE_BYTES, dtype=torch.uint8) for _ in range(group.size)]
    dist.all_gather(received, torch.from_numpy(sent), group.channel)
    messages = [each.numpy().tobytes() for each in received]
    if not all(each.startswith(pickle.PROTO) for each in messages):
        return group.gather(value)
    return [pickle.loads(each) for each in messages]  # pickle ignores the bytes after its end
