"""For `--user-dir`: the first rank writes into collectives.txt how many it had made on the host before each update."""

from pathlib import Path

import lmkit
from lmkit.training.updater import Updater

_update = Updater.update


def _counted(self, *arguments):
    group = self.replica.group
    if group.is_first:
        with Path("collectives.txt").open("a") as stream:
            print(group.channel._get_sequence_number_for_group(), file=stream)
    return _update(self, *arguments)


Updater.update = _counted


@lmkit.register_criterion("many_metrics")
class ManyMetrics(lmkit.Criterion):
    """Its report is too long for one collective."""

    def forward(self, model, batch):
        loss = lmkit.Mean(lmkit.token_loss(model, batch), lmkit.count_targets(batch["target"]))
        return lmkit.Scores({"loss": loss}, {f"metric_{number}": lmkit.Mean(number, 1) for number in range(200)})
