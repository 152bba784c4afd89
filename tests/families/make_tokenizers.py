"""Writes tokenizers.json: tokenizers with various settings, and transformers' tokens for each.

    python tests/families/make_tokenizers.py
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import transformers

HERE = Path(__file__).resolve().parent
TEXT = "a<tool>b <s> ab</s>a <end> b"
MESSAGE = "ab a"
TEMPLATE = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}b{{ unk_token }}{{ tool_token }}"
LETTERS = list("abtolsendk<>/|fxu")
FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}


def tokenizer(first: list[str], space: str, **steps: object) -> dict[str, Any]:
    tokens = [*first, space, *LETTERS, "ab", f"{space}a"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    added = [FLAGS | {"id": vocabulary[text], "content": text, "special": True} for text in first]
    model = {"type": "BPE", "vocab": vocabulary, "merges": [["a", "b"], [space, "a"]]}
    return {"version": "1.0", "added_tokens": added, "model": model, **steps}


BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
SPACES = [
    {"type": "Prepend", "prepend": "▁"},
    {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
]
TOKENIZERS = {
    "pieces": tokenizer(
        ["<unk>", "<s>", "</s>"],
        "▁",
        normalizer={"type": "Sequence", "normalizers": SPACES},
        decoder={"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    ),
    "bytes": tokenizer(["<|endoftext|>"], "Ġ", pre_tokenizer=BYTES, decoder=BYTES),
}
LLAMA = {"tokenizer_class": "LlamaTokenizer"}
GPT2 = {"tokenizer_class": "GPT2Tokenizer"}
TOOL = FLAGS | {"content": "<tool>", "special": False}
# Each case has its tokenizer, its tokenizer_config.json, and any further files.
CASES: list[tuple[str, dict[str, Any], dict[str, Any]]] = [
    ("pieces", {}, {}),
    ("pieces", LLAMA, {}),
    ("pieces", LLAMA | {"add_prefix_space": False}, {}),
    ("pieces", LLAMA | {"legacy": True}, {}),
    ("pieces", {"tokenizer_class": "LlamaTokenizerFast", "bos_token": None}, {}),
    ("pieces", LLAMA | {"add_bos_token": True, "add_eos_token": True}, {}),
    ("pieces", LLAMA | {"split_special_tokens": True}, {}),
    ("pieces", {"tokenizer_class": "PreTrainedTokenizerFast", "add_prefix_space": False}, {}),
    ("bytes", GPT2, {}),
    ("bytes", GPT2 | {"add_prefix_space": True}, {}),
    ("bytes", {"added_tokens_decoder": {"21": TOOL}}, {}),
    ("bytes", {"added_tokens_decoder": {"21": TOOL | {"content": "<end>", "lstrip": True}}}, {}),
    ("bytes", {"additional_special_tokens": ["<tool>", "<end>"]}, {}),
    ("bytes", {"extra_special_tokens": {"tool_token": "<tool>"}}, {}),
    ("bytes", {"eos_token": "<tool>", "bos_token": "<end>"}, {}),
    ("bytes", {}, {"added_tokens.json": {"<end>": 22, "<tool>": 21}}),
    ("bytes", {}, {"special_tokens_map.json": {"additional_special_tokens": ["<tool>"]}}),
    ("bytes", {"bos_token": "<end>"}, {"special_tokens_map.json": {"bos_token": "<tool>"}}),
    ("bytes", {"added_tokens_decoder": {}}, {"special_tokens_map.json": {"bos_token": "<tool>"}}),
]


def run_case(name: str, settings: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
    files = {"tokenizer_config.json": settings} | more
    always = {"tokenizer.json": TOKENIZERS[name], "config.json": {"model_type": "llama"}}
    with tempfile.TemporaryDirectory() as folder:
        for file, contents in (files | always).items():
            (Path(folder) / file).write_text(json.dumps(contents))
        loaded = transformers.AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "user", "content": MESSAGE}]
    chat = loaded.apply_chat_template(messages, chat_template=TEMPLATE)["input_ids"]
    return {"tokenizer": name, "files": files, "ids": {"raw": loaded.encode(TEXT), "chat": chat}}


if __name__ == "__main__":
    inputs = {"text": TEXT, "message": MESSAGE, "template": TEMPLATE, "tokenizers": TOKENIZERS}
    cases = [run_case(*case) for case in CASES]
    (HERE / "tokenizers.json").write_text(json.dumps(inputs | {"cases": cases}) + "\n")
