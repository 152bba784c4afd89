"""Makes a tiny random model of each family in this folder, and what transformers says of it.

    python tests/families/make.py LLAMA_CPP

LLAMA_CPP is a checkout of llama.cpp, whose converter writes each model as a GGUF file too. This
needs torch, transformers 5, sentencepiece and gguf. The tests that read the results need none.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
import torch
import transformers

HERE = Path(__file__).resolve().parent
# This fills more than two pages, so the cache frees some in the windowed layers.
PROMPT = "you may not use this file except in compliance with the terms and conditions of the work"
NEW_TOKENS = 4
ALTERNATIVES = 4
END_TOKEN = 2
SIZES = {
    "vocab_size": 80,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
    "initializer_range": 0.3,
    "bos_token_id": 1,
    "eos_token_id": END_TOKEN,
}
LINEAR = {"rope_type": "linear", "rope_theta": 300.0, "factor": 4.0}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 50.0,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}
UNUSUAL_YARN = {"beta_fast": 4.0, "truncate": False}
GEMMA = {"head_dim": 12, "query_pre_attn_scalar": 5, "sliding_window": 9}
GEMMA3 = GEMMA | {
    "num_hidden_layers": 6,
    "rope_parameters": {
        "full_attention": LINEAR,
        "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
    },
}


@dataclass
class Case:
    model_type: str
    settings: dict[str, Any]
    # A GGUF file cannot express every setting, and behaves as if the config said this instead.
    once_converted: dict[str, Any] = field(default_factory=dict)


CASES = {
    "llama": Case("llama", {"rope_parameters": LINEAR}),
    "llama-biases": Case("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": Case("mistral", {"sliding_window": 9}, {"sliding_window": None}),
    "qwen2": Case(
        "qwen2",
        {
            "rope_parameters": YARN,
            "tie_word_embeddings": True,
            "use_sliding_window": True,
            "sliding_window": 9,
            "max_window_layers": 1,
        },
        {"use_sliding_window": False},
    ),
    "qwen3": Case(
        "qwen3",
        {
            "head_dim": 12,
            "rope_parameters": YARN | UNUSUAL_YARN | {"attention_factor": 1.3},
        },
        {"rope_parameters": YARN | UNUSUAL_YARN},
    ),
    "gemma2": Case(
        "gemma2",
        GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
        {"query_pre_attn_scalar": 12},
    ),
    "gemma3": Case("gemma3_text", GEMMA3, {"query_pre_attn_scalar": 12}),
}

MESSAGES = [
    {"role": "system", "content": "Be <brief> & 'naïve'"},
    {"role": "user", "content": "Hi"},
]
TEMPLATES = [
    "{{ tools is none }} {{ documents is none }} {{ tools is defined }} {{ tools is iterable }}",
    "{{ 'a' is sequence }} {{ messages[0] is mapping }} {{ messages is iterable }}",
    "{{ bos_token }}{{ unk_token }}{{ pad_token is defined }}{{ sep_token }}{{ image_token }}",
    "{{ messages | tojson }} {{ {'b': [1, 2.5, none], 'a': {}} | tojson(sort_keys=true) }}",
    "{{ {'b': [1, []], 'a': true} | tojson(indent=2) }}",
    "{{ messages[0] | tojson(ensure_ascii=true, separators=[',', ':']) }}",
    "a\r\n  {% generation %}\r\nb {%- endgeneration -%} c\rd\r\n",
    "{% for m in messages[::-1] %}{{ m.content.split(' ')[-1].upper() }}{% break %}{% endfor %}",
    "{% set n = namespace(x=0) %}{% for m in messages %}{% set n.x = 7 %}{% endfor %}{{ n.x }}",
    "{{ messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | list }}",
    "{{ messages }} {{ [none, 'a\\n\\\\b'] | string }}",
    "{{ messages[0].content | truncate(length=12) }}",
    "{{ strftime_now is defined }} {{ '%s!' | format(1) }}",
]


def train_tokenizer(folder: Path, model_type: str) -> list[int]:
    """Writes the tokenizer that the converter needs, and returns the prompt's tokens."""
    text = (HERE.parents[1] / "LICENSE-APACHE").read_text().lower()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text.split("\n")),
        model_prefix=folder / "tokenizer",
        model_type="bpe",
        vocab_size=SIZES["vocab_size"],
        add_dummy_prefix=not model_type.startswith("gemma"),
        minloglevel=2,
    )
    (folder / "tokenizer_config.json").write_text("{}")
    tokenizer = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    return list(tokenizer.encode(PROMPT, add_bos=True))


def random_model(config: transformers.PreTrainedConfig) -> torch.nn.Module:
    torch.manual_seed(0)
    # The other kinds of attention leave out Gemma 2's soft cap.
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            is_centred_on_1 = "norm" in name and not config.model_type.startswith("gemma")
            weight.data.uniform_(-0.5, 0.5).add_(float(is_centred_on_1))
    return model.eval()


def greedy_steps(model: torch.nn.Module, prompt: list[int]) -> list[list[tuple[int, float]]]:
    """The likeliest tokens and their log-probabilities at each step of an endless answer."""
    tokens = list(prompt)
    steps = []
    for _ in range(NEW_TOKENS):
        logprobs = model(input_ids=torch.tensor([tokens])).logits[0, -1].log_softmax(0)
        best = logprobs.topk(ALTERNATIVES).indices.tolist()
        steps.append([(token, round(logprobs[token].item(), 5)) for token in best])
        tokens.append(next(token for token in best if token != END_TOKEN))
    return steps


def keep(saved: Path, name: str) -> None:
    (HERE / name).mkdir(exist_ok=True)
    for file in ["config.json", "model.safetensors"]:
        shutil.copyfile(saved / file, HERE / name / file)


def make_case(name: str, case: Case, llama_cpp: Path, folder: Path) -> dict[str, Any]:
    def model_with(changes: dict[str, Any]) -> torch.nn.Module:
        settings = json.loads(json.dumps(SIZES | case.settings | changes))
        return random_model(transformers.AutoConfig.for_model(case.model_type, **settings))

    prompt = train_tokenizer(folder, case.model_type)
    model = model_with({})
    model.save_pretrained(folder)
    keep(folder, name)
    convert: list[str | Path] = [sys.executable, llama_cpp / "convert_hf_to_gguf.py", folder]
    convert += ["--outtype", "f32", "--model-name", name, "--outfile", HERE / name / "model.gguf"]
    subprocess.run(convert, check=True)
    converted = model_with(case.once_converted)
    return {"folder": greedy_steps(model, prompt), "gguf": greedy_steps(converted, prompt)}


def make_gemma3_with_vision(folder: Path) -> dict[str, Any]:
    vision = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 4, "patch_size": 2}
    text = SIZES | GEMMA | {"layer_types": ["full_attention", "sliding_attention"]}
    # Gemma 3 accepts this setting, and does not use it.
    text["attn_logit_softcapping"] = 1.0
    model = random_model(transformers.Gemma3Config(text_config=text, vision_config=vision))
    model.save_pretrained(folder)
    keep(folder, "gemma3-vision")
    return {"folder": greedy_steps(model, train_tokenizer(folder, "gemma3"))}


def render_templates() -> dict[str, Any]:
    named = {"bos_token": "<s>", "unk_token": "<unk>"}
    extra = {"image_token": "<image>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()),
        extra_special_tokens=extra,
        **named,
    )
    options = {"tokenize": False, "add_generation_prompt": True}
    texts = {
        template: tokenizer.apply_chat_template(MESSAGES, chat_template=template, **options)
        for template in TEMPLATES
    }
    return {"messages": MESSAGES, "special_tokens": named | extra, "texts": texts}


def main(llama_cpp: Path) -> None:
    models = {}
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            models[name] = make_case(name, case, llama_cpp, Path(folder))
    with tempfile.TemporaryDirectory() as folder:
        models["gemma3-vision"] = make_gemma3_with_vision(Path(folder))
    (HERE / "expected.json").write_text(json.dumps({"prompt": PROMPT, "models": models}) + "\n")
    (HERE / "templates.json").write_text(json.dumps(render_templates(), indent=2) + "\n")


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]))
