"""What the demo model is trained from: `python -m dlmjax.workflows.demo_model DIR`."""

import sys
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from dlmjax.data.demo import demo_pairs
from dlmjax.files import write_json

_START, _END, _MASK, _END_OF_TURN = "<|startoftext|>", "<|endoftext|>", "<|mdm_mask|>", "<|eot_id|>"
# An option with its number, a group with its article, the opening of a box, a word, a character.
_TOKEN = r" \(\d\)(?: the)? [A-Za-z]+| the [A-Z][a-z]+|\\boxed\{| ?[A-Za-z]+|[\s\S]"
_DRILLED_BARE_SHARE = 0.6
_TOKENIZER_CONFIG = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "bos_token": _START,
    "eos_token": _END,
    "pad_token": _END,
    "chat_template": "{{ bos_token }}{% for turn in messages %}{{ turn['content'] }}"
    + _END_OF_TURN
    + "{% endfor %}",
}
_CONFIG = {
    "model_type": "llada",
    "d_model": 64,
    "n_layers": 3,
    "n_heads": 4,
    "n_kv_heads": 4,
    "mlp_hidden_size": 128,
    "max_sequence_length": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000.0,
    "weight_tying": False,
}


def write_inputs(folder: Path) -> None:
    """A model folder without weights, and in it `pairs.jsonl` and `drills.jsonl`."""
    pairs = demo_pairs()
    tokenizer = _tokenizer({*pairs["prompt"], *pairs["response"]})
    folder.mkdir(parents=True, exist_ok=True)
    pairs.to_json(folder / "pairs.jsonl", orient="records", lines=True)
    drills = demo_pairs(bare_share=_DRILLED_BARE_SHARE)
    drills.to_json(folder / "drills.jsonl", orient="records", lines=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", _TOKENIZER_CONFIG)
    ids = {
        "embedding_size": tokenizer.get_vocab_size(),
        "mask_token_id": tokenizer.token_to_id(_MASK),
        "eos_token_id": tokenizer.token_to_id(_END),
    }
    write_json(folder / "config.json", _CONFIG | ids)


def _tokenizer(texts: set[str]) -> Tokenizer:
    """One token for each word of `texts`. Any other word is spelled in bytes."""
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    splitter = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_TOKEN), "isolated"), to_bytes])
    words = {word for text in texts for word, _ in splitter.pre_tokenize_str(text)}
    vocabulary = {word: id_ for id_, word in enumerate(sorted(words | set(to_bytes.alphabet())))}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    tokenizer.add_special_tokens([_START, _END, _MASK, _END_OF_TURN])
    return tokenizer


if __name__ == "__main__":
    write_inputs(Path(sys.argv[1]))
