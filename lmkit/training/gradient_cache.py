"""Gradient caching (Gao et al., 2021): one loss over the embeddings of all micro-batches and ranks of an update.

1. Every micro-batch but the first is embedded without gradients.
2. The first is embedded with gradients. The loss is taken on all embeddings, and its backward pass leaves a gradient
   on each of the cached ones.
3. The other micro-batches are embedded again, with the same dropout, and that gradient is passed on into the model.

So only one micro-batch's activations are held at a time, and an update of one micro-batch has no extra pass.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lmkit.criterions.base import replacing_forward
from lmkit.data.datasets.base import Batch
from lmkit.data.loading.loader import MicroBatch
from lmkit.distributed.device import is_out_of_memory
from lmkit.distributed.replicas import Replica
from lmkit.errors import RunError, UserError
from lmkit.metrics import Mean, Scores

Embeddings = Mapping[str, Tensor]

_OUT_OF_MEMORY = -1  # what a rank announces in place of its number of samples


class GradientCache:
    """Makes the passes of a criterion that has `caches_gradients`. For each update, call `fill`, then `in_pass`.

    Attributes:
        cached_loss: After the forward pass of a later micro-batch, a number whose gradient is the cached one, which
            already has the weights of the loss terms and the loss scale. Otherwise it is 0.
    """

    def __init__(self, replica: Replica) -> None:
        self._replica, self._group, self._criterion = replica, replica.group, replica.objective.criterion
        # A sharded rank that has run out of memory announces that in the middle of its pass, and so out of turn.
        self._channel = self._group.for_another_thread().channel if self._group.size > 1 else None
        self._announcement: Any = None
        self._cached: list[Embeddings] = []
        self._has_run_out = False
        self.cached_loss: Any = 0.0

    def fill(
        self,
        micro_batches: Sequence[MicroBatch],
        filler: Callable[[], MicroBatch],
        passes: int,
        seeded: Callable[[MicroBatch], contextlib.AbstractContextManager[None]],
    ) -> MicroBatch | None:
        """Embed all micro-batches but the first without gradients. Return the one that ran out of memory, if any.

        Args:
            micro_batches: This rank's share of the update.
            filler: Makes a batch for a pass that does not count, since sharded ranks must make equally many.
            passes: The most micro-batches that any rank has.
            seeded: Returns the context in which a micro-batch gets the dropout that it will get again later.
        """
        self._cached, failed = [], None
        for number in range(1, passes):
            is_real = number < len(micro_batches) and failed is None
            if not is_real and not self._replica.is_sharded:
                break
            micro_batch = micro_batches[number] if is_real else filler()
            with torch.no_grad(), seeded(micro_batch), replacing_forward(functools.partial(self._store, is_real)):
                if self._replica.run(micro_batch.batch) is None and is_real:
                    failed = micro_batch
        self._has_run_out = failed is not None
        return failed

    @contextlib.contextmanager
    def in_pass(self, number: int, is_real: bool) -> Iterator[None]:
        """Within the block, the criterion makes the pass with gradients of micro-batch `number`, or of a filler."""
        if number:
            forward = functools.partial(self._pass_on, self._cached[number - 1] if is_real else {})
        else:
            forward = functools.partial(self._score_all, is_real)
        with replacing_forward(forward):
            yield
        self.cached_loss = 0.0
        if number == 0 and self._channel is not None:
            if self._announcement is None:  # memory ran out before the criterion was called
                self._announce(_OUT_OF_MEMORY)
            self._announcement.wait()
            self._announcement = None

    def _embed(self, model: nn.Module, batch: Batch) -> Embeddings:
        embeddings = self._criterion.embed_samples(model, batch)
        if not isinstance(embeddings, Mapping) or {len(rows) for rows in embeddings.values()} != {batch["nsentences"]}:
            raise UserError(
                f"{type(self._criterion).__name__}.embed_samples must return a dict of tensors, each with one row "
                "for each sample of the batch."
            )
        return embeddings

    def _store(self, is_real: bool, model: nn.Module, batch: Batch) -> Scores:
        embeddings = self._embed(model, batch)
        if is_real:  # a copy, because a view would keep all of the model's output alive
            self._cached.append(
                {name: rows.clone().requires_grad_(rows.is_floating_point()) for name, rows in embeddings.items()}
            )
        return Scores({})

    def _pass_on(self, cached: Embeddings, model: nn.Module, batch: Batch) -> Scores:
        embeddings = self._embed(model, batch)
        for name, rows in cached.items():
            if rows.grad is not None:
                self.cached_loss = self.cached_loss + (embeddings[name].float() * rows.grad).sum()
        return Scores({})

    def _score_all(self, is_real: bool, model: nn.Module, batch: Batch) -> Scores:
        try:
            first = self._embed(model, batch)
            own = {name: torch.cat([rows, *(each[name] for each in self._cached)]) for name, rows in first.items()}
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error) and self._channel is not None:
                self._announce(_OUT_OF_MEMORY)
            raise
        if self._channel is None:
            return self._criterion.score_embeddings(own)
        count = len(next(iter(own.values()))) if is_real else 0
        announced = self._announce(_OUT_OF_MEMORY if self._has_run_out else count)
        self._announcement.wait()
        counts = announced.tolist()
        if _OUT_OF_MEMORY in counts:  # all ranks will start the update again
            return Scores({})
        return self._score_with_other_ranks(own, counts)

    def _announce(self, count: int) -> Tensor:
        """Start to exchange the ranks' numbers of samples. The result has them once `_announcement` is complete."""
        counts = torch.zeros(self._group.size, dtype=torch.long)
        counts[self._group.rank] = count
        self._announcement = dist.all_reduce(counts, group=self._channel, async_op=True)
        return counts

    def _score_with_other_ranks(self, own: Embeddings, counts: list[int]) -> Scores:
        """Return this rank's share of the loss on all ranks' embeddings. `counts` has each rank's number of samples.

        Every rank with samples computes the whole loss, so the backward pass needs no exchange.
        """
        start, count = sum(counts[: self._group.rank]), counts[self._group.rank]
        try:
            everyone = {name: rows.new_zeros(sum(counts), *rows.shape[1:]) for name, rows in own.items()}
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise RunError(f"Out of memory on the embeddings of {sum(counts):,} samples. Lower --batch-size.") from None
        for name, rows in everyone.items():
            rows[start : start + count] = own[name][:count].detach()
            self._replica.add_up(rows)
        if not count:
            return Scores({})
        # The ranks' gradients are added up. That is right for a rank's own rows, which no other rank has a gradient
        # for, but it would count the criterion's parameters once for each rank.
        shares = sum(map(bool, counts))
        for name, rows in own.items():
            if rows.requires_grad:
                rows.register_hook(lambda grad: grad * shares)
                everyone[name][start : start + count] = rows
        scores, is_first = self._criterion.score_embeddings(everyone), self._group.is_first
        losses = {name: Mean(total / shares, size if is_first else 0) for name, (total, size) in scores.losses.items()}
        return Scores(losses, scores.metrics if is_first else {})
