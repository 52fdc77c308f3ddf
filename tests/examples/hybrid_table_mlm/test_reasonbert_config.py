"""Config files in the layout of ReasonBERT's authors."""

import copy
import tarfile
from pathlib import Path

import pytest

import lmkit
from support import refusal, run
from support.configs import options, suggested_command, write_config
from support.huggingface import save_model, save_tokenizer
from support.tables import PLUGIN, write_lines

USER = f"--user-dir {PLUGIN}"
FILE = {
    "name": "trial",
    "n_gpus": 1,
    "seed": 9,
    "tokenizer": "model",
    "mlm_probability": 0.3,
    "save_dir": "runs",
    "arch": {"type": "HybridPairModel", "args": {"bert_version": "model", "use_column_row": True, "agg": "max"}},
    "train_dataset": {
        "type": "HybridPairDataset",
        "args": {"urls": "{0..1}.tar", "batch_size": 2, "max_seq_length": [8, 12, 36], "length": 4, "token_type": True},
    },
    "trainer": {"num_train_epochs": 2, "learning_rate": 1e-2, "logging_steps": 1, "fp16": True},
}


def changed(section, **values):
    file = copy.deepcopy(FILE)
    file[section]["args"] |= values
    return file


def write_shards():
    links = {"Sky": [[4, 7]], "Sea": [[13, 16]]}
    evidence = {"text": "red sky blue sea", "s_loc": [0, 16], "pair_locs": list(links.values()), "all_links": links}
    pairs = [{"pair": list(links), "s2s": [evidence]}]
    write_lines("record.json", [{"s1_text": "red sky leaf sea", "s1_all_links": links, "sentence_pairs": pairs}])
    for number in range(2):
        with tarfile.open(f"{number}.tar", "w") as shard:
            for name in "ab":
                shard.add("record.json", f"{name}.json")


def test_a_file_trains_after_the_command_that_it_suggests():
    save_model("model", "bert", "MaskedLM")
    save_tokenizer("model", mask_token="<mask>")
    write_shards()
    run(suggested_command(run("train", USER, "--config", write_config(FILE), status=2).err))

    def train(file, **more):
        return lmkit.train("DATA", config=write_config(file), user_dir=PLUGIN, cpu=True, **more)

    typed = train(FILE)
    assert typed.save_dir == Path("runs/trial")
    assert [row["num_updates"] for row in typed.metrics] == [1, 2, 3, 4]
    untyped = train(changed("train_dataset", token_type=False), save_dir="untyped").metrics
    assert untyped[0]["loss"] != typed.metrics[0]["loss"]


def test_the_section_trainer_is_not_taken_for_duals():
    assert options(FILE, f"{USER} --user-dir speech_span_qa")["task"] == "hybrid_table_mlm"


def test_the_meaning_of_the_keys():
    found = options(changed("arch", bert_version="google/tapas-base", use_all_target=True) | {"n_gpus": 2}, USER)
    wanted = {"finetune_from_model": "hf:google/tapas-base@no_reset", "all_targets": True, "row_column_loss": "max"}
    wanted |= {"max_query_length": 8, "max_evidence_length": 12, "tokens_per_sample": 36, "mask_prob": 0.3}
    wanted |= {"distributed_world_size": 2, "batch_size": 2, "seed": 9, "disable_validation": True}
    assert {name: found[name] for name in wanted} == wanted
    text_only = options(FILE | {"arch": {"type": "SentencePairModel", "args": {"bert_version": "roberta-large"}}}, USER)
    assert (text_only["finetune_from_model"], text_only["row_column_loss"]) == ("hf:roberta-large", "none")


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (FILE | {"arch": {"type": "SentencePairModelForQA"}}, "arch.type is not supported. Only the files for"),
        (FILE | {"mlm_probability": -1}, "line 6: mlm_probability is not supported"),
        (changed("arch", use_transform=True), "arch.args.use_transform is not supported"),
        (changed("train_dataset", max_seq_length=512), "train_dataset.args.max_seq_length is '512', but must be 3"),
    ],
)
def test_what_is_refused(file, message):
    assert message in refusal("train", USER, "--config", write_config(file))
