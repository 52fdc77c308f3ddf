"""Preprocessing for `instruction_tuning`: each conversation becomes its token ids and the spans of its answers."""

import re
from collections.abc import Iterator

import numpy as np

from lmkit.data.readers.corpus import corpus_of
from lmkit.data.readers.findings import Findings
from lmkit.data.readers.inputs import named_files
from lmkit.data.readers.json_records import whole_text
from lmkit.data.storage.folder_writer import FolderWriter
from lmkit.data.storage.row_writers import row_writers
from lmkit.data.tokenizers import Tokenizer, TokenizerFactory
from lmkit.data.tokenizers.base import restore_tokenizer
from lmkit.errors import UserError
from lmkit.messages import excerpt, notice, warn
from lmkit.models.inherited import CHAT_TEMPLATE
from lmkit.tasks.common.reading import required_input_files
from lmkit.tasks.instruction_tuning.encoding import encoder_for
from lmkit.tasks.instruction_tuning.records import ChatDataConfig, ConversationFiles, Example
from lmkit.tasks.instruction_tuning.template import ChatTemplate, plain_template, stored_template

_MANY_UNKNOWN = 0.05  # the share of unknown tokens above which they get a warning


def preprocess_conversations(cfg: ChatDataConfig, make_tokenizer: TokenizerFactory, out: FolderWriter) -> None:
    """Read the conversations of all splits, choose the chat template, and write the data folder."""
    files = required_input_files(cfg, out)
    given = _read_template(cfg, out)
    splits = {name: ConversationFiles(group, cfg, needs_answers=True) for name, group in files.items()}

    def training_texts() -> Iterator[str]:
        for example in splits["train"]:
            yield from (f"{message['role'].capitalize()}: {message['content']}" for message in example.messages)

    tokenizer = make_tokenizer(corpus_of(training_texts) if "train" in splits else None)
    if given is not None:
        template = ChatTemplate(given, tokenizer, f"the chat template {cfg.chat_template}")
    elif own := stored_template(tokenizer.files(), {}):
        template = ChatTemplate(own, tokenizer, "the tokenizer's chat template")
    else:
        breaks_matter = encoder_for(tokenizer).line_break is not None
        has_lines = breaks_matter and any(_has_multiline_answer(each) for split in splits.values() for each in split)
        template = ChatTemplate(plain_template(tokenizer, has_lines), tokenizer, "the plain chat template")
    _announce(template)
    out.use_tokenizer(_with_template(tokenizer, template.source))
    for name, split in splits.items():
        _write(out, name, split, template)


def _read_template(cfg: ChatDataConfig, out: FolderWriter) -> str | None:
    if cfg.chat_template is None:
        return None
    first, *others = named_files([cfg.chat_template], cfg, out.scratch)
    if others:
        raise UserError(f"--chat-template {cfg.chat_template} names several files. Name the one with the template.")
    return whole_text(first)


def _has_multiline_answer(example: Example) -> bool:
    return any(each["role"] == "assistant" and re.search("[\r\n]", each["content"]) for each in example.messages)


def _announce(template: ChatTemplate) -> None:
    """Say which template is used, or raise a `UserError` if it cannot be trained on."""
    if not template.writes_answers:
        raise UserError(
            f"No answer can be located in the text of {template.name}. Give a --chat-template that is Jinja text, and "
            "writes the content of each of its `messages`."
        )
    if template.end_token is None:
        raise UserError(
            f"No special token of the tokenizer follows an answer in {template.name}, so the model could not learn to "
            "stop. Give a --chat-template with eos_token after each answer, or add the template's own end token with "
            "--add-tokens."
        )
    end = template.encoder.tokenizer.dictionary[template.end_token]
    notice(f"Using {template.name}, in which an answer ends with {end}.")
    if template.lead.strip():
        notice(f"It writes {excerpt(template.lead)} between the prompt and the answer, so that is trained too.")


def _with_template(tokenizer: Tokenizer, source: str) -> Tokenizer:
    """Return a copy of the tokenizer that has the template among its files."""
    copy = restore_tokenizer(tokenizer.name, tokenizer.dictionary, tokenizer.files() | {CHAT_TEMPLATE: source.encode()})
    if CHAT_TEMPLATE not in copy.files():
        raise UserError(f"--tokenizer {tokenizer.name} cannot keep a chat template: its files() must return all files.")
    return copy


def _write(out: FolderWriter, name: str, split: ConversationFiles, template: ChatTemplate) -> None:
    """Write a split's token ids, and beside them the start and the end of each answer. Print what was found."""
    specials = template.encoder.tokenizer.dictionary.specials
    unk = None if specials.get("unk") in (specials.get("eos"), template.end_token) else specials.get("unk")
    findings, count, tokens, trained, longest, unknown = Findings(), 0, 0, 0, 0, 0
    with row_writers(out, {name: None, f"{name}.answers": np.int32}) as (ids_writer, answers_writer):
        for where, _, messages in split:
            if not any(message["role"] == "assistant" and message["content"].strip() for message in messages):
                findings.add("no answer, so the record is left out", where)
                continue
            try:
                ids, answers, spells_special = template.encode(messages)
            except UserError as error:
                split.refuse(f"{where}: {error}")
                continue
            if spells_special:
                findings.add("the spelling of a special token in a message, which is read as ordinary text", where)
            ids_writer.add(ids)
            answers_writer.add([place for answer in answers for place in answer])
            count, tokens, longest = count + 1, tokens + len(ids), max(longest, len(ids))
            trained += sum(end - start for start, end in answers)
            unknown += 0 if unk is None else ids.count(unk)
        split.report(name)
        if not count:
            raise UserError(f"{name} has no conversation with an answer.{findings}\nFor prompts, use lmkit-predict.")
    summary = f"{name}: {count:,} conversations, {tokens:,} tokens, {trained:,} in answers; the longest has {longest:,}"
    notice(f"{summary}; {unknown:,} unknown tokens" if unknown else summary)
    findings.report(warn, name)
    if unknown > _MANY_UNKNOWN * tokens:
        warn(f"{unknown / tokens:.0%} of the tokens of {name} are unknown to the tokenizer. lmkit-inspect shows them.")
