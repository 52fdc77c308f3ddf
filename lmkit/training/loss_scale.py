"""Dynamic loss scaling for float16: halve the scale on an overflow, and double it after many updates without one."""

from lmkit.config.schema import CommonConfig


class LossScale:
    """The factor, in `value`, by which the loss is multiplied so that float16 gradients do not underflow."""

    def __init__(self, cfg: CommonConfig, update_freq: int) -> None:
        self.value = cfg.fp16_init_scale
        self._quiet = 0  # updates since the scale last changed
        self._window = cfg.fp16_scale_window or max(2**14 // update_freq, 1)
        self._floor = max(cfg.threshold_loss_scale or 0, cfg.min_loss_scale)

    def overflowed(self) -> bool:
        """Halve the scale after an overflow. Returns False if it was at its minimum already."""
        before = self.value
        if before > self._floor:
            self.value = max(before / 2, self._floor)
        self._quiet = 0
        return self.value < before

    def succeeded(self) -> None:
        """Count an update without overflow, and double the scale after `--fp16-scale-window` of them."""
        self._quiet += 1
        if self._quiet >= self._window:
            self.value, self._quiet = self.value * 2, 0

    def state_dict(self) -> dict[str, float]:
        return {"value": self.value, "quiet": self._quiet}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.value, self._quiet = state["value"], int(state["quiet"])
