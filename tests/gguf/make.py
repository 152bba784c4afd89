"""Makes the tiny GGUF model in this folder with llama.cpp's own tools, and what it should answer.

    python tests/gguf/make.py LLAMA_CPP

LLAMA_CPP is a checkout with llama-quantize and llama-gguf-split in build/bin. This needs torch,
transformers, sentencepiece and gguf. The tests that read the results need none of them.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import sentencepiece
import torch
import transformers

HERE = Path(__file__).resolve().parent
HEAD_DIM = 32
LAYERS = 1
TEXTS = [
    "Licensed under the Apache License, you may not use this file except in compliance.",
    "  two  spaces,\ta tab\nand a line ",
    "Übergrößenträger 🦙 1234",
]
TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{% endfor %}"


def train_tokenizer(folder: Path) -> sentencepiece.SentencePieceProcessor:
    sentencepiece.SentencePieceTrainer.train(
        input=HERE.parents[1] / "LICENSE-APACHE",
        model_prefix=folder / "tokenizer",
        model_type="bpe",
        vocab_size=448,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    settings = {"chat_template": TEMPLATE, "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))


def random_model(vocabulary: int) -> transformers.LlamaForCausalLM:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=256,
        intermediate_size=256,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=HEAD_DIM,
        max_position_embeddings=512,
        initializer_range=0.08,
        tie_word_embeddings=True,
        rope_parameters={
            "rope_type": "llama3",
            "rope_theta": 500.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32,
        },
    )
    model = transformers.LlamaForCausalLM(config).eval()
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.data.uniform_(0.5, 1.5)
    return model


def take_quantized_weights(model: transformers.LlamaForCausalLM, path: Path) -> None:
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, LAYERS)
    for name, weight in model.named_parameters():
        tensor = stored[names.get_name(name, try_suffixes=[".weight"])]
        values = torch.tensor(gguf.quants.dequantize(tensor.data, tensor.tensor_type))
        if "q_proj" in name or "k_proj" in name:
            values = values.view(-1, HEAD_DIM // 2, 2, weight.shape[1]).transpose(1, 2)
        values = values.reshape(weight.shape)
        assert (values - weight).norm() < 0.1 * weight.norm(), name
        weight.data = values


def main(llama_cpp: Path) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        tokenizer = train_tokenizer(folder)
        model = random_model(tokenizer.vocab_size())
        model.save_pretrained(folder)
        floats = folder / "f32.gguf"
        quantized = folder / "q4_k_m.gguf"
        convert: list[str | Path] = [sys.executable, llama_cpp / "convert_hf_to_gguf.py", folder]
        programs = llama_cpp / "build/bin"
        commands: list[list[str | Path]] = [
            [*convert, "--outtype", "f32", "--model-name", "tiny", "--outfile", floats],
            [programs / "llama-quantize", floats, quantized, "Q4_K_M"],
            [programs / "llama-gguf-split", "--split-max-tensors", "7", quantized, HERE / "tiny"],
        ]
        for command in commands:
            subprocess.run(command, check=True)
        take_quantized_weights(model, quantized)

    ids = [tokenizer.encode(text, add_bos=True) for text in TEXTS]
    logprobs = model(torch.tensor(ids[:1])).logits[0, -1].log_softmax(0).tolist()
    expected = {"texts": TEXTS, "ids": ids, "logprobs": [round(value, 3) for value in logprobs]}
    (HERE / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
