"""The base classes of `fairseq.models`."""

from typing import Any

from torch import Tensor, nn

NO_LIMIT = 1_000_000  # what fairseq's `max_positions` returns for inputs of any length


def normalized(net_output: Any, log_probs: bool) -> Tensor:
    """Return the probabilities, or with `log_probs` their logarithms, of the logits in a model's output."""
    logits: Tensor = (net_output if isinstance(net_output, Tensor) else net_output[0]).float()
    return logits.log_softmax(-1) if log_probs else logits.softmax(-1)


class _Base(nn.Module):
    """The methods that fairseq's models, encoders and decoders share."""

    def max_positions(self) -> Any:
        return NO_LIMIT

    def set_num_updates(self, num_updates: int) -> None:
        pass

    def get_normalized_probs(self, net_output: Any, log_probs: bool, sample: Any = None) -> Tensor:
        return normalized(net_output, log_probs)

    def upgrade_state_dict_named(self, state_dict: dict[str, Any], name: str) -> dict[str, Any]:
        return state_dict


class BaseFairseqModel(_Base):
    """fairseq's base class of models. A subclass implements `build_model(args, task)` and `forward`."""

    @classmethod
    def add_args(cls, parser: Any) -> None:
        pass

    @classmethod
    def build_model(cls, args: Any, task: Any) -> "BaseFairseqModel":
        raise NotImplementedError(f"{cls.__name__} must implement build_model(args, task)")

    def get_targets(self, sample: Any, net_output: Any) -> Tensor:
        return sample["target"]

    def extract_features(self, *arguments: Any, **named: Any) -> Any:
        return self(*arguments, **named)

    def set_num_updates(self, num_updates: int) -> None:
        for module in self.modules():
            if module is not self and hasattr(module, "set_num_updates"):
                module.set_num_updates(num_updates)  # type: ignore[operator]


class FairseqEncoder(_Base):
    """fairseq's base class of encoders."""

    def __init__(self, dictionary: Any) -> None:
        super().__init__()
        self.dictionary = dictionary


class FairseqDecoder(FairseqEncoder):
    """fairseq's base class of decoders. A subclass implements `extract_features` and `output_layer`."""

    def forward(self, prev_output_tokens: Tensor, encoder_out: Any = None, **named: Any) -> Any:
        features, extra = self.extract_features(prev_output_tokens, encoder_out=encoder_out, **named)  # type: ignore[operator]
        return self.output_layer(features), extra  # type: ignore[operator]


class FairseqIncrementalDecoder(FairseqDecoder):
    """fairseq's base class of decoders with a cache. lmkit always passes whole inputs, so the cache is unused."""

    def get_incremental_state(self, incremental_state: Any, key: str) -> Any:
        return (incremental_state or {}).get((id(self), key))

    def set_incremental_state(self, incremental_state: Any, key: str, value: Any) -> Any:
        if incremental_state is not None:
            incremental_state[id(self), key] = value
        return incremental_state


class FairseqLanguageModel(BaseFairseqModel):
    """fairseq's base class of models that consist of a decoder."""

    supported_targets = frozenset({"future"})

    def __init__(self, decoder: Any) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, src_tokens: Tensor, **named: Any) -> Any:
        return self.decoder(src_tokens, **named)

    def extract_features(self, src_tokens: Tensor, **named: Any) -> Any:
        return self.decoder.extract_features(src_tokens, **named)

    def output_layer(self, features: Tensor, **named: Any) -> Any:
        return self.decoder.output_layer(features, **named)

    def get_normalized_probs(self, net_output: Any, log_probs: bool, sample: Any = None) -> Tensor:
        return self.decoder.get_normalized_probs(net_output, log_probs, sample)

    def max_positions(self) -> Any:
        return self.decoder.max_positions()

    max_decoder_positions = max_positions


class FairseqEncoderModel(BaseFairseqModel):
    """fairseq's base class of models that consist of an encoder."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, src_tokens: Tensor, src_lengths: Tensor | None = None, **named: Any) -> Any:
        return self.encoder(src_tokens, src_lengths, **named)

    def get_normalized_probs(self, net_output: Any, log_probs: bool, sample: Any = None) -> Tensor:
        return normalized(net_output["encoder_out"] if isinstance(net_output, dict) else net_output, log_probs)

    def max_positions(self) -> Any:
        return self.encoder.max_positions()
