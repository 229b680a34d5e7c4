"""The plugin in the real vLLM, which needs an environment of its own: see scripts/test-vllm."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

import attnkit.vllm
from oracle import assert_close
from vllm_engines import (
    DRAFTING,
    PROMPTS,
    assert_tokens_of_transformers,
    engine_of,
    int32,
    start_engine,
    step_of,
    vllm,
)
from whole_models import CONFIGS, prompt, seeded, stock


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next"])
def test_an_engine_with_prefix_caching(family, vllm_log, tmp_path):
    model = stock(family)
    engine = start_engine(model, tmp_path, enable_prefix_caching=True)
    assert vllm_log == ["attnkit runs model.layers.0.linear_attn"]
    assert_tokens_of_transformers(engine, model, [*PROMPTS, prompt(300, 3)])
    (again,) = assert_tokens_of_transformers(engine, model, [prompt(300, 3) + prompt(9, 4)])
    assert again.num_cached_tokens > 0


def test_a_kda_engine_with_prefix_caching(vllm_log, tmp_path, monkeypatch):
    """Without Kimi's MLA layers and experts, which vLLM has only for GPUs."""
    monkeypatch.setattr(torch.cuda, "Stream", SimpleNamespace)  # for those
    monkeypatch.setattr("vllm.models.kimi_k3.nvidia.model.maybe_init_gemm_rs_ar", lambda *_: False)
    # Or the CPU would run it without chunks and prefix caching.
    monkeypatch.setattr("vllm.config.ModelConfig.use_mla", False)
    config = CONFIGS["kimi_linear"]()
    config.update({"layer_types": ["linear_attention"] * 2, "mlp_layer_types": ["dense"] * 2})
    config.rms_norm_eps = 1e-5  # which vLLM's gated norm has whatever the config says
    model = seeded(config)
    sizes = {"head_dim": 128, "num_heads": 2, "short_conv_kernel_size": 4}
    layers = {"kda_layers": [1, 2], "full_attn_layers": []}
    config.update({"linear_attn_config": sizes | layers, "first_k_dense_replace": 2})
    model.save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")  # whose dense MLPs are named as experts
    renamed = {name.replace("block_sparse_moe", "mlp"): it.clone() for name, it in weights.items()}
    save_file(renamed, tmp_path / "model.safetensors")
    engine = engine_of(tmp_path, enable_prefix_caching=True)
    assert vllm_log == [f"attnkit runs model.layers.{it}.self_attn" for it in (0, 1)]
    assert_tokens_of_transformers(engine, model, [*PROMPTS, prompt(300, 3)])
    (again,) = assert_tokens_of_transformers(engine, model, [prompt(300, 3) + prompt(9, 4)])
    assert again.num_cached_tokens > 0


@pytest.fixture(scope="module")
def drafting_engine(tmp_path_factory):
    options = {"speculative_config": DRAFTING, "enable_prefix_caching": False}
    return start_engine(stock("qwen3_5"), tmp_path_factory.mktemp("drafting"), **options)


def test_an_engine_with_drafts(drafting_engine):
    assert_tokens_of_transformers(drafting_engine, stock("qwen3_5"), PROMPTS)
    counts = {it.name: getattr(it, "value", None) for it in drafting_engine.get_metrics()}
    assert counts["vllm:spec_decode_num_draft_tokens"] > 0


def kda_like(module, config, prefix):
    """vLLM's layer with the weights of a transformers module, and caches full of NaN."""
    from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention

    sizes = {"head_dim": 128, "num_heads": 2, "short_conv_kernel_size": 4}
    fields = {"hidden_size": 64, "hidden_act": "silu", "rms_norm_eps": 1e-5}
    layer = KimiGatedDeltaNetAttention(
        SimpleNamespace(**fields, linear_attn_config=sizes), config, prefix
    )
    weights = {name.removeprefix("forget_gate."): it for name, it in module.state_dict().items()}
    joined = [weights.pop(f"{name}_proj.weight") for name in ("q", "k", "v", "b", "f_a")]
    weights |= {"in_proj_qkvgfab.weight": torch.cat(joined), "A_log": weights["A_log"].flatten()}
    layer.load_state_dict(weights)
    module.o_norm.variance_epsilon = layer.o_norm.eps
    for part in layer.children():
        if hasattr(part, "quant_method"):
            part.quant_method.process_weights_after_loading(part)
    spec = layer.get_kv_cache_spec(config)
    layer.bind_kv_cache(torch.full((9, 1, 1, 1 << 18), -1, dtype=torch.int8))
    builder = layer.get_attn_backend().get_builder_cls()
    return layer, builder(spec, [prefix], config, torch.device("cpu"))


# For each of two sequences: its first position, its new tokens, and if they are drafts, how many
# tokens the previous step kept.
STEPS = [
    ((0, 9, None), (0, 1, None)),
    ((9, 1, None), (1, 1, None)),
    ((10, 4, 1), (2, 5, None)),
    ((12, 3, 2), (7, 4, 1)),
    ((15, 1, 3), (11, 2, 4)),
]


def metadata_of(builder, step):
    first, new, kept = zip(*step, strict=True)
    drafts = [-1 if count is None else n - 1 for n, count in zip(new, kept, strict=True)]
    accepted = [count or 1 for count in kept]
    return builder.build(0, step_of(first, new), int32([*accepted, 1]), int32([*drafts, -1]))


@pytest.mark.parametrize("layout", ["SD", "DS"])
@torch.no_grad()
def test_kda_on_vllms_metadata(layout, drafting_engine, vllm_log, monkeypatch):
    from vllm.config import set_current_vllm_config
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers.mamba import mamba_utils

    monkeypatch.setattr(mamba_utils, "get_conv_state_layout", lambda: layout)
    config, prefix = drafting_engine.llm_engine.vllm_config, f"{layout}.layers.0.self_attn"
    module = stock("kimi_linear").model.layers[0].self_attn
    with set_current_vllm_config(config):
        layer, builder = kda_like(module, config, prefix)
    assert vllm_log == [f"attnkit runs {prefix}"]

    x = torch.randn(2, 16, 64)
    expected = module(x)
    with set_forward_context(None, config):  # how vLLM measures memory
        assert not layer(x[0], None).any()
    for step in STEPS:
        places = [(row, slice(first, first + new)) for row, (first, new, _) in enumerate(step)]
        with set_forward_context({prefix: metadata_of(builder, step)}, config):
            y = layer(torch.cat([x[it] for it in places] + [x[0, :2]]), None)
        assert_close(y[:-2], torch.cat([expected[it] for it in places]), "float32")


def inkling_layer(config, prefix, local, head_dim=64):
    from vllm.config import set_current_vllm_config
    from vllm.models.inkling.configs import InklingModelConfig
    from vllm.models.inkling.nvidia.attention import InklingAttention

    sizes = {"num_heads": 4, "num_kv_heads": 2, "head_dim": head_dim}
    sizes |= {"rel_extent": 7, "local_extent": 5, "is_local": local}
    with set_current_vllm_config(config):
        model = InklingModelConfig(hidden_size=64)
        return InklingAttention(model, **sizes, prefix=prefix, conv_owner=None)


@pytest.mark.parametrize("local", [False, True])
def test_inkling_on_vllms_metadata(local, drafting_engine, vllm_log):
    """Only the attention itself: the steps before it need a GPU."""
    from vllm.forward_context import set_forward_context
    from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadata

    config, prefix = drafting_engine.llm_engine.vllm_config, f"{local}.layers.0.attn"
    layer = inkling_layer(config, prefix, local)
    assert vllm_log == [f"attnkit runs {prefix}"]
    layer.bind_kv_cache(torch.randn(5, 16, 2, 128).transpose(1, 2))
    table = torch.tensor([[3, 1], [4, 2], [0, 0]], dtype=torch.int32)
    metadata = FlashAttentionMetadata(
        num_actual_tokens=12,
        max_query_len=11,
        query_start_loc=torch.tensor([0, 1, 12, 12], dtype=torch.int32),
        max_seq_len=25,
        seq_lens=torch.tensor([25, 20, 0], dtype=torch.int32),
        block_table=table,
        slot_mapping=None,
    )
    q, bias = torch.randn(14, 4, 64) * 8, torch.randn(14, 4, layer.rel_extent)
    output = torch.empty_like(q)
    with set_forward_context({prefix: metadata}, config):
        layer._attention(q, bias, output)

    pools = layer._split_kv_cache()  # as vLLM's own kernel reads them
    for row, (sequence, position) in enumerate([(0, 24), *((1, it) for it in range(9, 20))]):
        seen = torch.arange(position, position - 5 if local else -1, -1)  # nearest first
        keys, values = (it[table[sequence]].flatten(0, 1)[seen][:, [0, 0, 1, 1]] for it in pools)
        scores = torch.einsum("hd,shd->hs", q[row], keys) / 64
        scores[:, : layer.rel_extent] += bias[row]
        assert_close(output[row], torch.einsum("hs,shd->hd", scores.softmax(1), values), "float32")


def test_a_layer_that_stays_with_vllm(drafting_engine, vllm_log):
    layer = inkling_layer(drafting_engine.llm_engine.vllm_config, "wide.layers.0", False, 1024)
    assert not layer.on_attnkit
    assert vllm_log == [
        "attnkit leaves wide.layers.0 to vLLM: its heads have 1024 channels, and attnkit takes 512"
    ]


def test_another_version_is_declined(vllm_log, monkeypatch):
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

    monkeypatch.setattr(AttentionLayerBase, "__new__", lambda kind: "untouched")
    monkeypatch.setattr(vllm, "__version__", "0.32.1")
    attnkit.vllm.register()
    assert vllm_log == ["attnkit takes no layers: it knows vLLM 0.32.0, and this is 0.32.1"]
    assert AttentionLayerBase() == "untouched"
