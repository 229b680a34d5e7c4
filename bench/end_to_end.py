#!/usr/bin/env python3
"""Times transformers' `generate` before and after `accelerate`, and prints a Markdown table.

The weights are random. Qwen3.5-0.8B is whole. The others are a few layers at their real width, with
dense MLPs or 16 experts, and a small vocabulary. On a GPU, transformers uses flash-linear-attention
and causal-conv1d if they are installed.
"""

import argparse
import importlib.util
import itertools
import re
import statistics
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import attnkit

CUT = {"vocab_size": 32768, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
THREE_TO_ONE = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
}
# The defaults of each config class are the released model's sizes.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3.5-0.8b": (
        "Qwen3_5TextConfig",
        {
            "hidden_size": 1024,
            "intermediate_size": 3584,
            "num_hidden_layers": 24,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "linear_num_value_heads": 16,
            "tie_word_embeddings": True,
        },
    ),
    "qwen3.5-moe": ("Qwen3_5MoeTextConfig", CUT | THREE_TO_ONE | {"num_experts": 16}),
    "qwen3-next": ("Qwen3NextConfig", CUT | THREE_TO_ONE | {"num_experts": 16}),
    "kimi-linear": ("KimiLinearConfig", CUT | THREE_TO_ONE | {"num_local_experts": 16}),
    "inkling": (
        "InklingTextConfig",
        CUT
        | {"num_hidden_layers": 3, "mlp_layer_types": ["dense"] * 3}
        | {"layer_types": ["hybrid_sliding", "hybrid_sliding", "hybrid"]},
    ),
    "deepseek-v3.2": ("DeepseekV32Config", CUT | {"num_hidden_layers": 3}),
    "glm-5": ("GlmMoeDsaConfig", CUT | {"num_hidden_layers": 3}),
}
HEADER = (
    "| Model | Prefill before, ms | after | Decode before, ms a step | after "
    "| Peak before, MiB | after | Logits differ by |\n|---|---:|---:|---:|---:|---:|---:|---:|"
)


class Measurement(NamedTuple):
    prefill_ms: float
    decode_ms: float
    peak_mib: float  # above what the model takes at rest
    first_logits: torch.Tensor


def build(name: str, device: str, dtype: str) -> Any:
    config_class, fields = MODELS[name]
    config = getattr(transformers, config_class)(**fields)
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def _process_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) << 10 if found else 0


def _start_peak(on_gpu: bool) -> int:
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()
    Path("/proc/self/clear_refs").write_text("5")
    return _process_bytes("VmRSS")


def generate(model: Any, ids: torch.Tensor, steps: int) -> Measurement:
    times: list[float] = []
    logits: list[torch.Tensor] = []

    def note(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if not logits:
            logits.append(scores.cpu())
        if ids.is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter())
        return scores

    at_rest = _start_peak(ids.is_cuda)
    times.append(time.perf_counter())
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=1 + steps,
        do_sample=False,
        eos_token_id=None,
        logits_processor=[note],
    )
    peak = torch.cuda.max_memory_allocated() if ids.is_cuda else _process_bytes("VmHWM")
    prefill, *decodes = (1e3 * (end - start) for start, end in itertools.pairwise(times))
    return Measurement(prefill, statistics.median(decodes), (peak - at_rest) / 2**20, logits[0])


def measure(model: Any, ids: torch.Tensor, steps: int, repeats: int) -> Measurement:
    """The medians of `repeats` runs. An uncounted one first compiles and tunes what needs it."""
    _, *runs = (generate(model, ids, steps) for _ in range(1 + repeats))
    return Measurement(
        statistics.median(run.prefill_ms for run in runs),
        statistics.median(run.decode_ms for run in runs),
        max(run.peak_mib for run in runs),
        runs[0].first_logits,
    )


def compare(name: str, model: Any, ids: torch.Tensor, steps: int, repeats: int) -> str:
    before = measure(model, ids, steps, repeats)
    attnkit.transformers.accelerate(model)
    after = measure(model, ids, steps, repeats)
    difference = (after.first_logits - before.first_logits).norm() / before.first_logits.norm()
    return (
        f"| {name} | {before.prefill_ms:.1f} | {after.prefill_ms:.1f} "
        f"| {before.decode_ms:.2f} | {after.decode_ms:.2f} "
        f"| {before.peak_mib:.0f} | {after.peak_mib:.0f} | {difference:.1e} |"
    )


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=list(MODELS), help="default: all")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    add("--batch", type=positive, default=1, help="sequences; default: %(default)s")
    add("--tokens", type=positive, default=4096, help="in each prompt; default: %(default)s")
    add("--steps", type=positive, default=16, help="of decoding; default: %(default)s")
    add("--repeats", type=positive, default=3, help="default: %(default)s")
    args = parser.parse_args()

    peers = ("fla", "causal_conv1d")
    if args.device == "cpu":  # transformers would send CPU tensors to their GPU kernels
        sys.modules.update(dict.fromkeys(peers))  # type: ignore[arg-type]
    found = [it for it in peers if args.device == "cuda" and importlib.util.find_spec(it)]
    if "fla" in found:  # transformers would silently do without one that fails to load
        importlib.import_module("fla.ops")
    print(f"Before: transformers {transformers.__version__}", *found, sep=" with ", end=".\n\n")
    print(HEADER)
    for name in args.models:
        model = build(name, args.device, args.dtype)
        ids = torch.randint(
            3, model.config.vocab_size, (args.batch, args.tokens), device=args.device
        )
        print(compare(name, model, ids, args.steps, args.repeats), flush=True)
        del model


if __name__ == "__main__":
    main()
