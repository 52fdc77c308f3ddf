"""The flags of fairseq-generate and fairseq-interactive that lmkit's commands lack.

A model that runs in the real fairseq has them all. For lmkit's own, a harmless one gives a notice, and any other an
error. lmkit/config/fairseq_options.py has those of all commands.
"""

from collections.abc import Sequence

from lmkit.api.fairseq_commands import needs_fairseq, run_in_fairseq
from lmkit.cli.arguments import Arguments
from lmkit.config.flags import Parser
from lmkit.errors import UserError
from lmkit.messages import emit, notice

# Each reason has the flags that it applies to. One that ends in "=" takes a value.
_NO_EFFECT = {
    "decoding reads its inputs in one process": "num-workers= data-buffer-size=",
    "the model computes on real tokens only": "required-batch-size-multiple= left-pad-source= left-pad-target=",
    "fairseq does not apply it either": "no-early-stop no-beamable-mm",
    "without --seed, each run draws new samples": "no-seed-provided",
}
_REFUSED = {
    "lmkit does not use word alignments": "replace-unk print-alignment",
    "lmkit has no constrained search; --prefix-size fixes the start of each output": "constraints",
    "for varied outputs, use --sampling with --nbest": "diverse-beam-groups diverse-beam-strength diversity-rate",
    "to bound the length, use --min-len, --max-len-a and --max-len-b": "match-source-len",
    "lmkit does not add a language model's scores to a search": "lm-path lm-weight",
    "lmkit decodes without dropout": "retain-dropout retain-dropout-modules",
    "use --sacrebleu-tokenizer char": "sacrebleu-char-level",
    "it is for models that lmkit does not have": (
        "print-step iter-decode-eos-penalty iter-decode-max-iter iter-decode-force-max-iter iter-decode-with-beam "
        "iter-decode-with-external-reranker retain-iter-history decoding-format eos-token beam-mt max-len-a-mt "
        "max-len-b-mt lenpen-mt"
    ),
}


def ran_in_fairseq(name: str, arguments: Arguments) -> bool:
    """If the model needs the real fairseq, run fairseq's command `name` on it and return True."""
    if not needs_fairseq(arguments.early):
        return False
    from_file = [setting for setting in arguments.early if not setting.origin.startswith("--")]
    run_in_fairseq(name, arguments.early, arguments.argv, from_file, print_line=emit)
    return True


def without_fairseq_flags(argv: Sequence[str]) -> list[str]:
    """Return the arguments without the harmless flags, after a notice for each. Any other raises a `UserError`."""
    typed = {word.partition("=")[0].replace("_", "-") for word in argv}
    for reason, names in _REFUSED.items():
        for name in names.split():
            if f"--{name}" in typed:
                raise UserError(f"--{name} is not supported: {reason}. Remove it.")
    parser = Parser(add_help=False, allow_abbrev=False)
    for reason, names in _NO_EFFECT.items():
        for name in names.split():
            flag = name.removesuffix("=")
            spellings = f"--{flag}", f"--{flag.replace('-', '_')}"
            parser.add_argument(*spellings, action="store" if name.endswith("=") else "store_true")
            if f"--{flag}" in typed:
                notice(f"--{flag} changes nothing here: {reason}.")
    return parser.parse_known_args(argv)[1]
