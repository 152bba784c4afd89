"""PyTorch's eager form of each benchmark. Reads a case's name per line, and prints its times."""

import re
import sys
import time
from collections.abc import Callable
from functools import lru_cache

import torch
from torch.nn import functional

Call = Callable[[], object]
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}


def rope(x: torch.Tensor) -> Call:
    cos, sin = (torch.randn(4096, 1, x.shape[2], dtype=x.dtype) for _ in range(2))
    positions = torch.arange(x.shape[0]) * 250 + 7

    def call() -> torch.Tensor:
        low, high = x.chunk(2, -1)
        return x * cos[positions] + torch.cat((-high, low), -1) * sin[positions]

    return call


def attention(case: str, dtype: torch.dtype) -> Call:
    attend = functional.scaled_dot_product_attention
    if "prefill" in case:
        q, k, v = (torch.randn(1, heads, 2048, 128, dtype=dtype) for heads in (32, 8, 8))
        return lambda: attend(q, k, v, is_causal=True, enable_gqa=True)
    # A group's query heads become rows, which is faster than `enable_gqa`.
    q, k, v = (torch.randn(8, 8, rows, 128, dtype=dtype) for rows in (4, 2048, 2048))
    return lambda: attend(q, k, v)


def scatter(tokens: int, cache: torch.Tensor) -> Call:
    batch, heads, _, head_dim = cache.shape
    new = torch.randn(batch, tokens, heads, head_dim, dtype=cache.dtype)
    sequences = torch.arange(batch)[:, None]
    slots = 40 * sequences + 7 + torch.arange(tokens)
    caches = (cache, cache.clone())

    def call() -> None:
        for half in caches:
            half[sequences, :, slots] = new

    return call


def keep_accepted(layer: torch.Tensor) -> Call:
    layers = [layer.clone() for _ in range(32)]
    base = layer.shape[3] - 63
    accepted = base + torch.tensor([3, 17, 40, 62])

    def call() -> None:
        for each in layers:
            each[:, :, :, base : base + 4] = each.index_select(3, accepted)

    return call


def sample(case: str, dtype: torch.dtype) -> Call:
    ranks = torch.randperm(128_256) + 1
    logits = (torch.randn(len(ranks)) if "flat" in case else -1.4 * ranks.log()).to(dtype)

    def nucleus() -> torch.Tensor:
        best, tokens = logits.topk(50) if "top-k" in case else logits.sort(descending=True)
        weights = (best.float() / 0.8).softmax(0)
        weights[weights.cumsum(0) - weights >= 0.9] = 0
        return tokens[weights.multinomial(1)]

    if "greedy" in case:
        return lambda: logits.argmax()
    if "top-p" in case:
        return nucleus
    return lambda: (logits.float() / 0.8).softmax(0).multinomial(1)


@lru_cache(maxsize=1)
def prepare(case: str) -> Call | None:
    name, last_word = case.split()[0].strip("`"), case.split()[-1]
    if last_word not in DTYPES or "rows" in case:
        return None
    dtype = DTYPES[last_word]
    if name == "Attention":
        return attention(case, dtype)
    if name == "Sampler":
        return sample(case, dtype)
    shapes = [list(map(int, dims.split(","))) for dims in re.findall(r"\[(.*?)]", case)]
    if not shapes:
        return None
    x, other = torch.randn(shapes[0], dtype=dtype), torch.randn(shapes[-1], dtype=dtype)
    weight = torch.randn(x.shape[-1], dtype=dtype)
    if name == "causal_softmax":
        rows, columns = x.shape[-2:]
        mask = torch.full((rows, columns), -torch.inf, dtype=dtype).triu(columns - rows + 1)
        return lambda: (x + mask).softmax(-1)
    if name == "Rope":
        return rope(x)
    if name == "scatter":
        return scatter(int(case.split()[2]), x)
    if name == "keep_accepted":
        return keep_accepted(x)
    simple: dict[str, Call] = {
        "rms_norm": lambda: functional.rms_norm(x, weight.shape, weight, 1e-5),
        "add_rms_norm": lambda: functional.rms_norm(x + other, weight.shape, weight, 1e-5),
        "silu_mul": lambda: functional.silu(x).mul_(other),
        "gelu_mul": lambda: functional.gelu(x, approximate="tanh").mul_(other),
        "Linear": lambda: functional.linear(x, other),
    }
    return simple.get(name)


def seconds_per_call(call: Call, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls


def samples(call: Call) -> list[float]:
    first = seconds_per_call(call, 1)
    if first > 0.2:
        return [first]
    calls = max(1, int(0.01 / seconds_per_call(call, 2)))
    return [seconds_per_call(call, calls) for _ in range(5)]


def main() -> None:
    torch.set_num_threads(int(sys.argv[1]))
    with torch.inference_mode():
        for line in sys.stdin:
            call = prepare(line.strip())
            times = samples(call) if call else []
            # Its threads spin for a while, and would slow the next contender.
            time.sleep(0.05)
            print(*times, flush=True)


main()
