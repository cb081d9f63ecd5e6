"""What a run records of its tokenizer, and the start token of a base model."""

import json
import shutil

import pytest
from conftest import FIXTURES
from small_jobs import ITEMS

import dlmjax
from dlmjax import DlmjaxError, Model
from dlmjax.evaluation.run_folder import claim_folder
from dlmjax.models.tokenizer import Tokenizer


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    "change",
    [
        lambda content: content.update(normalizer={"type": "NFKC"}),
        lambda content: content.update(pre_tokenizer={"type": "Whitespace"}),
        lambda content: content.update(decoder={"type": "Fuse"}),
        lambda content: content["model"]["merges"].pop(),
        lambda content: content["added_tokens"][0].update(lstrip=True),
    ],
)
def test_a_changed_tokenizer_has_another_identity(tiny_model, altered_checkpoint, change):
    edit((folder := altered_checkpoint("llada")) / "tokenizer.json", change)
    assert Tokenizer(folder).identity != tiny_model("llada").tokenizer.identity


def test_merges_in_their_own_file_count_but_not_their_line_ends(altered_checkpoint):
    folder = altered_checkpoint("dream")
    before, lines = Tokenizer(folder).identity, (folder / "merges.txt").read_bytes().splitlines()
    (folder / "merges.txt").write_bytes(b"\r\n".join(lines))
    assert Tokenizer(folder).identity == before
    (folder / "merges.txt").write_bytes(b"\n".join(lines[:-1]))
    assert Tokenizer(folder).identity != before


def test_a_tokenizer_saved_by_another_version_keeps_its_identity(tiny_model, altered_checkpoint):
    def as_older(content):
        model = content["model"]
        model["merges"] = [" ".join(m) if isinstance(m, list) else m for m in model["merges"]]
        del model["ignore_merges"]

    edit((folder := altered_checkpoint("llada")) / "tokenizer.json", as_older)
    edit(folder / "tokenizer_config.json", lambda content: content.update(model_max_length=99))
    assert Tokenizer(folder).identity == tiny_model("llada").tokenizer.identity


def test_a_changed_normaliser_does_not_resume(tiny_model, altered_checkpoint, tmp_path):
    same = {"data": ITEMS, "out": tmp_path, "cells": [dlmjax.Sampler(window=8, tokens_per_step=2)]}
    dlmjax.sweep(tiny_model("llada"), **same)
    folder = altered_checkpoint("llada")
    edit(folder / "tokenizer.json", lambda each: each.update(normalizer={"type": "Lowercase"}))
    with pytest.raises(DlmjaxError, match="different tokenizer_settings"):
        dlmjax.sweep(Model(folder), **same)


def test_an_older_run_takes_the_settings_that_first_resume_it(tmp_path):
    folder = shutil.copytree(FIXTURES / "stored/1/run", tmp_path / "run")
    identity = dlmjax.Results(folder).info["identity"] | {"tokenizer_settings": "1"}
    with claim_folder(folder, identity) as info:
        assert info["identity"] == identity


@pytest.mark.parametrize(("model_type", "has_start"), [("Dream", True), ("qwen2", False)])
def test_dreams_base_model_gets_the_start_token(altered_checkpoint, model_type, has_start):
    folder = altered_checkpoint("dream", model_type=model_type)
    edit(folder / "tokenizer_config.json", lambda content: content.pop("chat_template"))
    tokenizer = Model(folder).tokenizer
    expected = tokenizer.encode("<|beginoftext|>" * has_start + "Who?", special=True)
    assert tokenizer.encode_turns(["Who?"]) == [expected]
    assert tokenizer.encode_rendered("Who", then="?") == expected
    assert tokenizer.encode_turn_in_parts(["Who?", "."]) == [expected, tokenizer.encode(".")]
    # So a run made without the token is not continued with it.
    assert (tokenizer.fingerprint != Tokenizer(folder).fingerprint) == has_start
