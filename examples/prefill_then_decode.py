"""Runs two prompts through one layer of a checkpoint, then decodes both together.

python examples/prefill_then_decode.py MODEL_FOLDER LAYER_INDEX
"""

import sys

import numpy as np

import attnkit

if len(sys.argv) != 3:
    sys.exit(__doc__)

layer = attnkit.load_layer(sys.argv[1], index=int(sys.argv[2]))
cache = layer.new_cache(sequences=2, tokens=4096)
print(layer)

# Random rows stand in for the hidden states that the rest of a model would supply.
random = np.random.default_rng(0)
y = layer(random.standard_normal((120, layer.hidden_size)), cache, lengths=[100, 20])
for _ in range(10):
    y = layer(random.standard_normal((2, layer.hidden_size)), cache, lengths=[1, 1])
print(f"after {cache.lengths} tokens the outputs begin with\n{y[:, :4]}")
