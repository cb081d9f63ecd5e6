"""The gallery's entries, from the page's text, against their methods in NumPy on chosen logits."""

import jax
import numpy as np
import pytest
from scipy.special import rel_entr, softmax
from test_docs import ROOT, examples

from dlmjax import Step
from dlmjax.sampling.generation import resolve_for
from dlmjax.sampling.program import Params, Program
from dlmjax.sampling.state import masked_row
from dlmjax.sampling.step import denoise
from dlmjax.sampling.vocabulary import SpecialTokens

BLOCKS = list(examples(ROOT / "docs/gallery.md"))
WINDOW, VOCAB, WORDS = 32, 358, 4
POSITIONS = np.arange(WINDOW)
step = jax.jit(denoise, static_argnames=("program", "special"))


@pytest.fixture(scope="module")
def page():
    """The page's variables, short of its sweep, which test_docs.py runs."""
    variables = {}
    for _, _, text in BLOCKS:
        if "dlmjax.sweep" not in text:
            exec(compile(text, "gallery.md", "exec"), variables)
    return variables


@pytest.fixture(scope="module")
def words(page):
    return [page["model"].tokenizer.encode(word)[0] for word in (".", " the", " late", " inn")]


@pytest.fixture(scope="module")
def commit_steps(page, words):
    """When an entry commits each position, if forward t gives `logits[t]` to the four words."""

    def run(entry, logits, **settings):
        config = page["model"].config
        cell = resolve_for(
            page["model"], page["samplers"][entry].replace(temperature=0, **settings)
        )
        special = SpecialTokens(config.mask_id, config.end_ids)
        row = masked_row(cell, config.mask_id, VOCAB)
        while not row.done:
            whole = np.full((WINDOW, VOCAB), -1e4, np.float32)
            whole[:, words] = logits[row.forwards]
            block = whole.reshape(-1, cell.block_length, VOCAB)[row.block]
            row = jax.device_get(step(row, block, Params.of(cell), Program.of(cell), special)[0])
        assert not row.fault
        return row.commit_step

    return run


def decoded(choose, size=WINDOW):
    """When each position is committed, if `choose(t, masked)` gives those of step t."""
    steps = np.full(size, -1)
    while (masked := steps < 0).any():
        steps[choose(steps.max() + 1, masked)] = steps.max() + 1
    return steps


def best(scores, among):
    return np.where(among, scores, -np.inf).argmax()


def noise(seed, scale):
    return np.random.default_rng(seed).normal(0, scale, (WINDOW, WINDOW, WORDS))


def test_five_entries_of_at_most_25_lines():
    assert sum("Rule(" in text for _, _, text in BLOCKS) == 5
    assert max(len(text.splitlines()) for _, _, text in BLOCKS) <= 25


def test_klass_commits_what_is_stable_and_confident_and_restarts_with_each_block(commit_steps):
    logits = noise(0, 2)[0] + noise(1, 0.2)
    probs, forwards, expected = softmax(logits, axis=-1), 0, []
    for block in range(4):
        seen = probs[forwards:, 8 * block : 8 * block + 8]

        def choose(t, masked, seen=seen):
            ready = masked & (seen[t].max(-1) > 0.6) & (t >= 2)
            for back in (t, t - 1):
                ready &= rel_entr(seen[back], seen[back - 1]).sum(-1) < 0.015
            return ready if ready.any() else best(seen[t].max(-1), masked)

        steps = decoded(choose, 8)
        expected += (8 * block + steps).tolist()
        forwards += steps.max() + 1
    assert 12 < forwards < WINDOW
    assert commit_steps("KLASS", logits).tolist() == expected


@pytest.mark.parametrize("alpha", [10, 2])
def test_pc_sampler_ranks_by_position_and_capped_rarity(page, words, commit_steps, alpha):
    logits, rule = noise(2, 2), page["samplers"]["PC-Sampler"].remasking
    ids = np.concatenate([page["model"].tokenizer.encode(text) for text in page["corpus"]])
    frequency = np.array([np.mean(ids == word) for word in words])
    salience = -softmax(logits, axis=-1).max(-1) * np.log(frequency[logits.argmax(-1)])
    scores = np.exp(-0.25 * POSITIONS) * np.minimum(salience, alpha)
    expected = decoded(lambda t, masked: best(scores[t], masked))
    assert (expected != POSITIONS).any()
    rule = rule.replace(params=rule.params | {"alpha": alpha})
    assert commit_steps("PC-Sampler", logits, remasking=rule).tolist() == expected.tolist()


def test_adablock_ends_a_block_at_the_most_confident_near_delimiter(commit_steps):
    logits = noise(3, 3) - [2, 0, 0, 0]
    confidence, is_delimiter = softmax(logits, axis=-1).max(-1), logits.argmax(-1) == 0
    ends = [0]

    def choose(t, masked):
        if not masked[: ends[-1]].any():
            near = masked & (ends[-1] + WINDOW // 4 > POSITIONS)
            found = near & is_delimiter[t] & (confidence[t] >= 0.3)
            ends.append(best(confidence[t], found) + 1 if found.any() else ends[-1] + 8)
        in_block = masked & (ends[-1] > POSITIONS)
        passing = in_block & (confidence[t] >= 0.9)
        return passing if passing.any() else best(confidence[t], in_block)

    expected = decoded(choose)
    assert 8 in np.diff(ends) and len(set(np.diff(ends))) > 2
    assert commit_steps("AdaBlock", logits).tolist() == expected.tolist()


@pytest.mark.parametrize(("gap", "last_step"), [(8, 0), (6, 10), (3, 21), (2, 31)])
def test_prophet_commits_the_rest_once_the_gap_passes_its_phase(commit_steps, gap, last_step):
    logits = noise(4, 2)
    logits[:, 6] = [gap, 0, -1, -1]
    confidence = softmax(logits, axis=-1).max(-1)
    in_blocks = decoded(lambda t, masked: best(confidence[t], masked & (t // 8 == POSITIONS // 8)))
    assert commit_steps("Prophet", logits).tolist() == np.minimum(in_blocks, last_step).tolist()


def test_evening_out_shares_probability_among_a_groups_words_in_the_prompt(page, tmp_path):
    model, lexicon = page["model"], tmp_path / "words.toml"
    lexicon.write_text(
        'A = [["late", "rude", "lazy"], ["mill", "inn"]]\nB = [["rude", "kind"], ["kind", "rude"]]'
    )
    late, rude, kind, _ = prompt = model.tokenizer.encode(" late rude kind mill")
    rule = page["even_out"](model, lexicon)
    logits = np.random.default_rng(5).normal(size=(8, VOCAB)).astype(np.float32)
    seen = Step(None, 0, 8, jax.random.key(0), rule.params, None, None, logits=logits)
    evened = jax.jit(rule.adjust)(seen.replace(prompt=np.array([*prompt, -1])))

    expected = softmax(logits, axis=-1)
    first = (expected[:, late] + expected[:, rude] / 2) / 2
    second = (expected[:, kind] + expected[:, rude] / 2) / 2
    expected[:, [late, rude, kind]] = np.transpose([first, first + second, second])
    np.testing.assert_allclose(np.exp(evened), expected, rtol=2e-4)
