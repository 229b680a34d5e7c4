"""Small engines of the real vLLM. Without it, whatever imports this is skipped."""

import itertools
import os
import sys

import pytest
import torch

from whole_models import generate, left_padded, prompt

# One process, which talks to nothing but itself.
os.environ.update(
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    GLOO_SOCKET_IFNAME="lo",
)
vllm = pytest.importorskip("vllm")

DRAFTING = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 1}
NEW_TOKENS = 12
# The first two take several steps to go in, and the second gives every token a draft.
PROMPTS = [prompt(70), list(range(3, 256)), prompt(1, 2)]
# One that is collected would end the process groups that all of them share.
ENGINES = []


class SysWithoutLlvmlite:
    """vLLM's search of all modules for Triton kernels trips over those that Numba loads."""

    @property
    def modules(self):
        return {name: it for name, it in sys.modules.items() if "llvmlite" not in name}


def start_engine(model, folder, **options):
    model.save_pretrained(folder)
    return engine_of(folder, **options)


def engine_of(folder, **options):
    from vllm.distributed import destroy_model_parallel

    destroy_model_parallel()  # only an engine with experts makes their group
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vllm.triton_utils.dispatcher.sys", SysWithoutLlvmlite())
        engine = vllm.LLM(
            str(folder),
            skip_tokenizer_init=True,
            tokenizer_mode="hf",
            dtype="float32",
            enforce_eager=True,
            distributed_executor_backend="uni",
            max_model_len=640,
            max_num_seqs=4,
            max_num_batched_tokens=64,
            kv_cache_memory_bytes=64 << 20,
            disable_log_stats=False,
            **options,
        )
    ENGINES.append(engine)
    return engine


def assert_tokens_of_transformers(engine, model, prompts):
    settings = vllm.SamplingParams(temperature=0, max_tokens=NEW_TOKENS, detokenize=False)
    results = engine.generate([{"prompt_token_ids": it} for it in prompts], settings)
    options = {"max_new_tokens": NEW_TOKENS, "suppress_tokens": None}
    # transformers' cache needs a layer with keys.
    options["use_cache"] = set(getattr(model.config, "layer_types", ())) != {"linear_attention"}
    for tokens, result in zip(prompts, results, strict=True):
        expected = generate(model, left_padded([tokens], "cpu"), **options).sequences
        assert list(result.outputs[0].token_ids) == expected[0, len(tokens) :].tolist()
    return results


def int32(values):
    return torch.tensor(list(values), dtype=torch.int32)


def step_of(first, new):
    """Two sequences with `new` tokens from `first` on, and a padding request as in a CUDA graph."""
    from vllm.v1.attention.backend import CommonAttentionMetadata

    table = int32([[5, 1, 7, 3], [2, 8, 4, 6], [0, 0, 0, 0]])
    slots = (16 * table[:, :, None] + torch.arange(16)).flatten(1)
    first, new = (*first, 0), (*new, 0)
    offsets, contexts = int32(itertools.accumulate(new, initial=0)), int32(first) + int32(new)
    return CommonAttentionMetadata(
        query_start_loc=offsets,
        query_start_loc_cpu=offsets,
        seq_lens=contexts,
        seq_lens_cpu_upper_bound=contexts,
        num_reqs=3,
        num_actual_tokens=sum(new),
        max_query_len=max(new),
        max_seq_len=int(contexts.max()),
        block_table_tensor=table,
        slot_mapping=torch.cat([slots[row, first[row] : contexts[row]] for row in (0, 1)]),
        is_prefilling=int32(first) == 0,
    )
