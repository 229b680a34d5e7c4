"""Runs one layer from Python and from the command, in an environment with only NumPy besides."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

import attnkit

CONFIG = {
    "model_type": "qwen3_5",
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 4,
}
SHAPES = {
    "in_proj_qkv.weight": (64, 32),
    "in_proj_z.weight": (32, 32),
    "in_proj_b.weight": (2, 32),
    "in_proj_a.weight": (2, 32),
    "conv1d.weight": (64, 1, 4),
    "A_log": (2,),
    "dt_bias": (2,),
    "norm.weight": (16,),
    "out_proj.weight": (32, 32),
}

random = np.random.default_rng(0)
Path("model").mkdir()
Path("model/config.json").write_text(json.dumps(CONFIG))
weights = {name: random.standard_normal(shape, np.float32) / 4 for name, shape in SHAPES.items()}
save_file(
    {f"model.layers.0.linear_attn.{k}": v for k, v in weights.items()}, "model/model.safetensors"
)
x = random.standard_normal((20, 32), np.float32)
save_file({"input": x}, "in.safetensors")

assert Path(attnkit.__file__).is_relative_to(sys.prefix)
assert (Path(attnkit.__file__).parent / "_core.pyi").exists()
layer = attnkit.load_layer("model", 0, dtype="float32")
y = layer(x, layer.new_cache(tokens=20))
command = [Path(sys.prefix, "bin/attnkit"), "run", "model", "--layer=0", "--dtype=f32"]
files = ["--input=in.safetensors", "--output=out.safetensors"]
subprocess.run([*command, "--device=reference", *files], check=True)
expected = load_file("out.safetensors")["output"]
error = np.linalg.norm(y - expected) / np.linalg.norm(expected)
assert error < 1e-5, error
print(f"Python on {layer.device} and the command's reference differ by {error:.1e}")
