"""Knowledge distillation (Hinton et al., 2015): a student learns a teacher's distribution over tokens."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import nn

import lmkit


@dataclass
class DistillationConfig:
    teacher: str = lmkit.option("", "the teacher: a checkpoint, a Hugging Face folder or hf:NAME")
    teacher_weight: float = lmkit.option(0.5, "the KL loss's weight; cross-entropy gets 1 minus it", min=0, max=1)
    teacher_temperature: float = lmkit.option(2.0, "the softmax temperature of teacher and student", min=0.01)


@lmkit.register_criterion("distillation", dataclass=DistillationConfig)
class Distillation(lmkit.Criterion):
    """The cross-entropy of the data's tokens, and the KL divergence from the teacher at the same positions."""

    token_term = "nll"

    def __init__(self, cfg: DistillationConfig, task: lmkit.Task) -> None:
        super().__init__(cfg, task)
        if not cfg.teacher:
            raise lmkit.UserError("--criterion distillation needs --teacher MODEL.")
        self.teacher = lmkit.FrozenModel(cfg.teacher, task)
        self.weights = {"nll": 1 - cfg.teacher_weight, "teacher": cfg.teacher_weight}

    def counts(self, batch: lmkit.Batch) -> dict[str, int]:
        count = lmkit.count_targets(batch["target"])
        return {"nll": count, "teacher": count}

    def forward(self, model: nn.Module, batch: lmkit.Batch) -> lmkit.Scores:
        positions = lmkit.target_positions(batch["target"])
        student = model(**batch["net_input"])[0][positions].float()  # [targets, vocabulary]
        teacher = self.teacher(**batch["net_input"])[0][positions].float()
        nll = F.cross_entropy(student, batch["target"][positions], reduction="sum")

        temperature = self.cfg.teacher_temperature
        soft_student, soft_teacher = (student / temperature).log_softmax(1), (teacher / temperature).log_softmax(1)
        divergence = F.kl_div(soft_student, soft_teacher, reduction="sum", log_target=True) * temperature**2
        return lmkit.Scores({"nll": lmkit.Mean(nll, len(student)), "teacher": lmkit.Mean(divergence, len(student))})
