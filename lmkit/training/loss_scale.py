"""Dynamic loss scaling for float16: halve the scale on an overflow, and double it after a quiet stretch."""

from lmkit.config.schema import CommonConfig


class LossScale:
    def __init__(self, cfg: CommonConfig, update_freq: int) -> None:
        self.value = cfg.fp16_init_scale
        self._quiet = 0  # updates since the last change
        self._window = cfg.fp16_scale_window or max(2**14 // update_freq, 1)
        self._floor = max(cfg.threshold_loss_scale or 0, cfg.min_loss_scale)

    def overflowed(self) -> bool:
        """Lower the scale. False if it is as low as it may go, so that the scale was not at fault."""
        before = self.value
        self.value, self._quiet = min(max(before / 2, self._floor), before), 0
        return self.value < before

    def succeeded(self) -> None:
        self._quiet += 1
        if self._quiet >= self._window:
            self.value, self._quiet = self.value * 2, 0

    def state_dict(self) -> dict[str, float]:
        return {"value": self.value, "quiet": self._quiet}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.value, self._quiet = state["value"], int(state["quiet"])
