"""Sparse MLA in the real vLLM, through the model class that it builds for CUDA."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from oracle import assert_close
from vllm_engines import (
    DRAFTING,
    PROMPTS,
    assert_tokens_of_transformers,
    start_engine,
    step_of,
    vllm,
)
from whole_models import prompt, stock


def rounded_to_fp8(values):
    """With a power of two as the scale of each 128."""
    blocks = values.unflatten(-1, (-1, 128))
    scale = 2 ** (blocks.abs().amax(-1, keepdim=True) / 448).log2().ceil()
    return ((blocks / scale).to(torch.float8_e4m3fn).float() * scale).flatten(-2)


class IndexInFp8(TorchFunctionMode):
    """vLLM's indexer rounds its queries and keys, and that of transformers does not."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.matmul and args[0].shape[-2:] == (32, 128):  # the index heads
            args = (rounded_to_fp8(args[0]), rounded_to_fp8(args[1].mT).mT)
        return func(*args, **kwargs or {})


def start_sparse_engine(model, folder, **options):
    """vLLM has no sparse MLA on the CPU, and turns chunks and prefix caching off for any MLA."""
    from vllm.models.deepseek_v32.nvidia import model as for_cuda
    from vllm.platforms.cpu import CpuPlatform

    def adjust(config, stock_adjust=CpuPlatform.check_and_update_config):
        budget = config.scheduler_config.max_num_batched_tokens
        stock_adjust(config)
        config.scheduler_config.max_num_batched_tokens = budget
        config.scheduler_config.enable_chunked_prefill = True
        config.cache_config.enable_prefix_caching = True

    vllm.ModelRegistry.register_model(type(model).__name__, for_cuda.DeepseekV32ForCausalLM)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CpuPlatform, "check_and_update_config", staticmethod(adjust))
        patch.setattr(for_cuda, "has_full_vocab_on_rank", lambda _: False)  # avoids a GPU kernel
        return start_engine(model, folder, **options)


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return start_sparse_engine(stock("deepseek_v32"), tmp_path_factory.mktemp("deepseek"))


def test_an_engine_with_prefix_caching(deepseek):
    model = stock("deepseek_v32")
    with IndexInFp8():
        assert_tokens_of_transformers(deepseek, model, PROMPTS)
        (again,) = assert_tokens_of_transformers(deepseek, model, [PROMPTS[0] + prompt(9, 4)])
    assert again.num_cached_tokens > 0


def test_an_engine_with_drafts_and_a_shared_selection(vllm_log, tmp_path):
    model = stock("glm_moe_dsa")
    # vLLM's names for what transformers assumes, or reads elsewhere.
    model.config.update({"indexer_rope_interleave": True, "index_topk_pattern": "FS"})
    engine = start_sparse_engine(model, tmp_path, speculative_config=DRAFTING)
    assert vllm_log == [f"attnkit runs model.layers.{it}.self_attn" for it in (0, 1)]
    with IndexInFp8():
        assert_tokens_of_transformers(engine, model, PROMPTS)
    counts = {it.name: getattr(it, "value", None) for it in engine.get_metrics()}
    assert counts["vllm:spec_decode_num_draft_tokens"] > 0


def another_layer(config, prefix):
    from vllm.config import set_current_vllm_config
    from vllm.models.deepseek_v32.attention import DeepseekV32Attention

    lists = torch.zeros(64, 24, dtype=torch.int32)
    with set_current_vllm_config(config):
        return DeepseekV32Attention(config, config.model_config.hf_config, prefix, lists)


def forward(layer, config, x, step):
    from vllm.forward_context import set_forward_context

    builder = layer.get_attn_backend().get_builder_cls()(None, [], config, x.device)
    metadata = {layer.layer_name: builder.build(0, step)}
    with set_forward_context(metadata, config, slot_mapping={}):
        return layer(None, x)


@torch.no_grad()
def test_an_fp8_cache_with_padding_and_a_reused_selection(deepseek, monkeypatch):
    from vllm.forward_context import set_forward_context

    config = deepseek.llm_engine.vllm_config
    monkeypatch.setattr(config.cache_config, "cache_dtype", "fp8")
    layer = another_layer(config, "fp8.layers.0.self_attn")
    loaded = config.compilation_config.static_forward_context["model.layers.0.self_attn.attn"]
    for name, part in loaded.named_modules():  # with its weights as the engine has packed them
        if hasattr(part, "weight"):
            layer.set_submodule(name, part)
    layer.W_UK_T, layer.W_UV = loaded.W_UK_T, loaded.W_UV

    model, x = stock("deepseek_v32").model, torch.randn(2, 40, 64)
    module = model.layers[0].self_attn
    module.kv_a_layernorm.register_forward_hook(lambda _, __, latent: rounded_to_fp8(latent))
    turning = model.rotary_emb(x, torch.arange(40)[None])
    with IndexInFp8():
        expected = module(x, turning, torch.ones(2, 1, 40, 40).tril().bool())[0]
    with set_forward_context(None, config):  # how vLLM measures memory
        assert not layer(None, x[0]).any()

    for holder in (layer, layer.indexer.k_cache):
        spec = holder.get_kv_cache_spec(config)
        page = (1, spec.block_size, spec.page_size_bytes // spec.block_size)
        holder.bind_kv_cache(torch.full((9, *page), 255, dtype=spec.dtype))  # NaN
    assert layer.kv_cache.shape[2] == 656
    for first, new in (((0, 0), (30, 1)), ((30, 1), (1, 33)), ((31, 34), (1, 1))):
        places = [(row, slice(first[row], first[row] + new[row])) for row in (0, 1)]
        rows, step = torch.cat([x[it] for it in places] + [x[0, :2]]), step_of(first, new)
        y = forward(layer, config, rows, step)
        assert_close(y[:-2], torch.cat([expected[it] for it in places]), "bfloat16")
        assert not y[-2:].any()

    layer.skip_topk = True  # as multi-token prediction sets it from its second draft on
    layer.indexer.k_cache.kv_cache.zero_()
    assert torch.equal(forward(layer, config, rows, step), y)
    assert not layer.indexer.k_cache.kv_cache.any()


@pytest.mark.parametrize(
    ("part", "field", "value", "reason"),
    [
        ("cache_config", "cache_dtype", "nvfp4_ds_mla", "lacks its cache type, nvfp4_ds_mla"),
        ("attention_config", "backend", "FLASHMLA_SPARSE", "FLASHMLA_SPARSE was asked for"),
        ("parallel_config", "decode_context_parallel_size", 2, "it is context parallel"),
    ],
)
def test_a_layer_that_stays_with_vllm(part, field, value, reason, deepseek, vllm_log, monkeypatch):
    config = deepseek.llm_engine.vllm_config
    monkeypatch.setattr(getattr(config, part), field, value)
    with pytest.raises(NotImplementedError, match="not supported on CPU"):  # vLLM's own back end
        another_layer(config, f"{field}.layers.0.self_attn")
    assert vllm_log[0].endswith(reason)


def test_a_layer_follows_an_earlier_one_to_vllm(deepseek, vllm_log, monkeypatch):
    config = deepseek.llm_engine.vllm_config
    earlier = config.compilation_config.static_forward_context["model.layers.0.self_attn.attn"]
    monkeypatch.setattr(earlier, "on_attnkit", False)
    with pytest.raises(NotImplementedError, match="not supported on CPU"):
        another_layer(config, "drafter.layers.2.self_attn")
    assert vllm_log[0].endswith("an earlier layer stays there")
