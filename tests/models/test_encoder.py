import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import lmkit
from lmkit.config.resolve import TRAINING, resolve
from lmkit.config.settings import settings_from
from lmkit.kernels import rotary_angles, rotate
from lmkit.modules import keyed_dropout
from support import randomise

SYMBOLS = 50
ARCHES = ["modernbert_small", "roberta", "roberta_prenorm"]


def build(arch, **options):
    sizes = {"encoder_layers": 2, "encoder_embed_dim": 32, "encoder_attention_heads": 4, "encoder_ffn_embed_dim": 48}
    cfg = resolve(TRAINING, settings_from({"task": "masked_lm", "arch": arch, **sizes, **options}, "test")).config()
    task = types.SimpleNamespace(dictionary=range(SYMBOLS), max_positions=20)
    return randomise(lmkit.Encoder(cfg.model, task)).eval()


def batch():
    generator = torch.Generator().manual_seed(0)
    tokens, lengths = torch.randint(4, SYMBOLS, (3, 20), generator=generator), torch.tensor([20, 7, 13])
    scored = (torch.rand(3, 20, generator=generator) < 0.3) & (torch.arange(20) < lengths[:, None])
    return tokens, lengths, torch.where(scored, tokens.flip(1), lmkit.IGNORE)


def gradients(model, loss):
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, list(model.parameters()))])


@pytest.mark.parametrize("arch", ARCHES)
def test_padding_changes_nothing(arch):
    model, (tokens, lengths, _) = build(arch), batch()
    together = model(tokens, lengths)[0]
    for row, length in enumerate(lengths):
        torch.testing.assert_close(together[row, :length], model(tokens[row : row + 1, :length])[0][0])


@pytest.mark.parametrize("arch", ARCHES)
def test_the_loss_at_targets_equals_that_of_the_logits(arch):
    model, (tokens, lengths, target) = build(arch, dropout=0.2, attention_dropout=0.2).train(), batch()
    with keyed_dropout(1, 0, np.arange(3)):
        fast = model.target_loss(target, tokens, lengths)
    with keyed_dropout(1, 0, np.arange(3)):
        plain = F.cross_entropy(model(tokens, lengths)[0].flatten(0, 1), target.flatten(), reduction="sum")
    torch.testing.assert_close(fast, plain)
    torch.testing.assert_close(gradients(model, fast), gradients(model, plain), atol=1e-4, rtol=1e-4)


def test_dropout_follows_the_sample_and_the_update_and_not_the_batch():
    model, (tokens, lengths, _) = build("roberta", activation_dropout=0.1).train(), batch()

    def logits(rows, update):
        with keyed_dropout(1, update, np.array(rows)):
            return model(tokens[rows], lengths[rows])[0]

    torch.testing.assert_close(logits([0, 1, 2], 5)[2], logits([2], 5)[0])
    assert not torch.allclose(logits([2], 5), logits([2], 6))


def test_activation_checkpointing_gives_the_same_gradient():
    tokens, lengths, target = batch()
    found = []
    for recompute in (False, True):
        model = build("roberta", checkpoint_activations=recompute).train()
        with keyed_dropout(1, 0, np.arange(3)):
            found.append(gradients(model, model.target_loss(target, tokens, lengths)))
    assert torch.equal(*found)


@pytest.mark.parametrize("arch", ARCHES)
def test_the_longest_input_works_and_one_more_is_an_error(arch):
    model = build(arch)
    assert model(torch.ones(1, 20, dtype=torch.long))[0].shape == (1, 20, SYMBOLS)
    with pytest.raises(lmkit.UserError, match="21 tokens.*at most 20"):
        model(torch.ones(1, 21, dtype=torch.long))


def test_the_default_family_is_hugging_faces_modernbert():
    transformers = pytest.importorskip("transformers")
    ours, (tokens, lengths, _) = build("modernbert_small"), batch()
    config = transformers.ModernBertConfig(
        vocab_size=SYMBOLS, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4,
        global_attn_every_n_layers=1, global_rope_theta=10000.0,
        pad_token_id=1, bos_token_id=0, eos_token_id=2, cls_token_id=0, sep_token_id=2,
    )  # fmt: skip
    theirs = transformers.ModernBertForMaskedLM(config).eval()
    renames = {
        "stack.norm": "model.final_norm", "stack.": "model.", "blocks": "layers", ".tokens": ".tok_embeddings",
        "attention_norm": "attn_norm", "attention.qkv": "attn.Wqkv", "attention.out": "attn.Wo", "ffn_norm": "mlp_norm",
        ".up": ".mlp.Wi", ".down": ".mlp.Wo", "head.weight": "decoder.weight", "head.bias": "decoder.bias",
    }  # fmt: skip
    weights = ours.state_dict()
    for old, new in renames.items():
        weights = {name.replace(old, new): value for name, value in weights.items()}
    theirs.load_state_dict(weights)
    real = torch.arange(20) < lengths[:, None]
    torch.testing.assert_close(ours(tokens, lengths)[0][real], theirs(tokens, real).logits[real], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("arch", "offsets"), [("masked_small", [-1, 1, -1, 1]), ("modernbert_small", [-1, 1, -2, 2])])
def test_the_first_heads_start_on_their_neighbours(arch, offsets):
    torch.manual_seed(0)
    cfg = resolve(TRAINING, settings_from({"task": "masked_lm", "arch": arch}, "test")).config()
    model, seen = lmkit.Encoder(cfg.model, types.SimpleNamespace(dictionary=range(999), max_positions=64)), []
    model.stack.blocks[0].attention.qkv.register_forward_hook(lambda module, inputs, qkv: seen.append(qkv.clone()))
    model(torch.randint(999, (1, 64)))
    q, k, _ = rotate(seen[0], rotary_angles(torch.arange(64), 32, 10000.0), 8).view(64, 3, 4, 32).permute(1, 2, 0, 3)
    favourites = (q @ k.mT).argmax(2) - torch.arange(64)
    assert favourites.median(1).values.tolist() == offsets
