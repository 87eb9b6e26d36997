#!/usr/bin/env python3
"""Times PyTorch's fused attention on a GPU, for the ratios in src/catalog/data/kernels.toml.

Each figure is the time of a forward and a backward pass, over that of the plain case beside it.
"""

import importlib
import statistics
from typing import Any

torch = importlib.import_module("torch")
attention = importlib.import_module("torch.nn.attention")

HEADS, TOKENS, REPEATS = 32, 16384, 20
BACKENDS = ["CUDNN_ATTENTION", "FLASH_ATTENTION"]


def milliseconds(length: int, width: int, **options: Any) -> float:
    shape = (TOKENS // length, HEADS, length, width)
    *inputs, gradient = (torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(4))
    times = []
    for _ in range(REPEATS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        torch.autograd.grad(torch.nn.functional.scaled_dot_product_attention(*inputs, **options), inputs, gradient)
        end.record()
        end.synchronize()
        times.append(float(start.elapsed_time(end)))
    return statistics.median(times)


def ratio(plain: float, length: int, width: int, **options: Any) -> str:
    try:
        return f"{milliseconds(length, width, **options) / plain:.2f}"
    except RuntimeError:
        return "unsupported"


def report(length: int) -> None:
    causal, full = milliseconds(length, 128, is_causal=True), milliseconds(length, 128)
    print(f"  {length} tokens, heads of 128: {causal:.2f} ms causal, {full:.2f} ms over all keys")
    for width in [64, 96, 192, 256]:
        print(f"    heads of {width}: {ratio(causal, length, width, is_causal=True)}")
    for width in [64, 128]:
        plain = milliseconds(length, width, is_causal=True)
        print(f"    dropout, heads of {width}: {ratio(plain, length, width, is_causal=True, dropout_p=0.1)}")
    mask = torch.ones(length, length, device="cuda", dtype=torch.bool).tril()
    print(f"    a mask, against all keys: {ratio(full, length, 128, attn_mask=mask)}")


def main() -> None:
    print(torch.cuda.get_device_name(), "PyTorch", torch.__version__)
    for backend in BACKENDS:
        print(backend)
        with attention.sdpa_kernel(getattr(attention.SDPBackend, backend)):
            for length in [1024, 4096, 8192]:
                report(length)


if __name__ == "__main__":
    main()
