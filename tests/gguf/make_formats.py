"""Writes formats.txt: for each format, a checksum of what the gguf package makes of random blocks.

    python tests/gguf/make_formats.py

tests/suite/weights.rs draws the same bytes. They reach every entry of every codebook.
"""

from pathlib import Path

import gguf
import numpy as np

BLOCKS = 1024
FORMATS = """F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K
    IQ4_NL IQ4_XS MXFP4 IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS""".split()
MASK = 2**64 - 1
NAN_BITS = 0x7FC00000


def random_bytes(count: int) -> bytes:
    """The top byte of each state of Knuth's linear congruential generator."""
    state = 0
    drawn = bytearray()
    for _ in range(count):
        state = (state * 6364136223846793005 + 1442695040888963407) & MASK
        drawn.append(state >> 56)
    return bytes(drawn)


def line(name: str) -> str:
    kind = gguf.GGMLQuantizationType[name]
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.frombuffer(random_bytes(BLOCKS * block_bytes), np.uint8).reshape(4, -1)
    with np.errstate(all="ignore"):
        values = gguf.quants.dequantize(blocks, kind).reshape(-1)
    checksum = 0
    for bits in np.where(np.isnan(values), NAN_BITS, values.view(np.uint32)).tolist():
        checksum = (checksum * 1099511628211 + bits) & MASK
    return f"{name} {kind.value} {block_size} {block_bytes} {checksum}\n"


if __name__ == "__main__":
    Path(__file__).with_name("formats.txt").write_text("".join(map(line, FORMATS)))
