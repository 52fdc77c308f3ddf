from pathlib import Path

import pytest
import torch
import transformers

import lmkit
from lmkit.interop.base import export_weights
from lmkit.interop.huggingface.longformer import Longformer
from support import make_data, prose, random_model, randomise, refusal, run, saved
from support.tables import write_lines

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}


def theirs_of(kind, window):
    config = transformers.LongformerConfig(
        vocab_size=40, attention_window=window, max_position_embeddings=202, type_vocab_size=1, **SIZES
    )
    model = randomise(getattr(transformers, f"LongformerFor{kind}")(config)).eval()
    model.save_pretrained("theirs")
    return model


def batch_of(lengths, questions):
    tokens = torch.randint(4, 39, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(0))
    for row, (length, question) in enumerate(zip(lengths, questions, strict=True)):
        tokens[row, 0], tokens[row, [question, question + 1, length - 1]], tokens[row, length:] = 0, 2, 1
    return tokens, torch.tensor(lengths), tokens != 1


@pytest.mark.parametrize("window", [8, [4, 64]])
@pytest.mark.parametrize(("lengths", "questions"), [([64], [5]), ([151, 37, 6], [40, 3, 1])])
def test_outputs_and_gradients_equal_longformer_for_question_answering(window, lengths, questions):
    theirs, handle = theirs_of("QuestionAnswering", window), lmkit.load("theirs")
    tokens, sizes, real = batch_of(lengths, questions)
    output = theirs(input_ids=tokens, attention_mask=real.long())
    expected, found = (
        torch.stack([output.start_logits, output.end_logits], -1)[real],
        handle.model(tokens, sizes)[0][real],
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    weights = torch.randn_like(found)
    for logits in (expected, found):
        (logits * weights).sum().backward()
    links = Longformer("").links(handle.cfg.model, "QuestionAnswering")
    gradients = export_weights({name: p.grad for name, p in handle.model.named_parameters()}, links, "")
    torch.testing.assert_close(gradients, {n: p.grad for n, p in theirs.named_parameters()}, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["MaskedLM", "SequenceClassification", "QuestionAnswering"])
def test_a_longformer_comes_in_and_goes_out_whole(kind):
    theirs = theirs_of(kind, 8)
    run("convert theirs back --to huggingface")  # which compares the outputs with transformers'
    torch.testing.assert_close(type(theirs).from_pretrained("back").state_dict(), theirs.state_dict())


def test_roberta_turns_into_a_long_model():
    make_data("data", prose(200))
    short = random_model("data", "--task masked_lm --arch roberta --max-positions 96")
    once = f"--finetune-from-model {short} --lr 0 --max-update 1 --disable-validation"
    run("train data --task masked_lm --arch longformer --save-dir long", once)
    before, after = lmkit.load(short), lmkit.load("long/checkpoint_last.pt")
    assert (after.model.max_positions, after.cfg.model.attention_window) == (4096, 256)
    torch.testing.assert_close(after.log_probs(prose(3)), before.log_probs(prose(3)))
    positions = after.model.stack.embeddings.positions.weight
    assert torch.equal(positions[2:98], positions[98:194])
    run("convert long/checkpoint_last.pt exported --to huggingface")
    assert '"longformer"' in Path("exported/config.json").read_text()
    assert "--attention-window" in refusal("convert long/checkpoint_last.pt other --to fairseq")

    asked = {"question": "the cat", "context": prose(40), "answers": [{"text": "the", "answer_start": 0}]}
    run("preprocess --task span_qa --destdir qa --tokenizer data --trainpref", write_lines("qa.jsonl", [asked]))
    run("train qa --task span_qa --global-tokens --attention-window 4 --tokens-per-sample 400", once)
    weights, name = saved("checkpoints")["model"], "stack.blocks.1.attention.{}qkv.weight"
    assert torch.equal(weights[name.format("global_")], saved(short)["model"][name.format("")])
    run("convert checkpoints/checkpoint_last.pt reader --to huggingface")
