"""One of two processes, of which the second fails. Each prints its error, and stays alive.

failing_rank.py mpi|gloo MODEL HOW
"""

import contextlib
import datetime
import os
import sys
import time

import numpy as np

import attnkit

TIMEOUT = 3

library, model, how = sys.argv[1:]
if library == "mpi":
    group = attnkit.parallel.mpi(timeout=TIMEOUT)
    rank = group.rank
else:
    import torch.distributed as dist

    dist.init_process_group("gloo")
    group = dist.new_group(timeout=datetime.timedelta(seconds=TIMEOUT))
    rank = group.rank()


def does(mistake):
    return rank == 1 and how == mistake


def load():
    path = "/none" if does("path") else model
    dtype = "float16" if does("settings") else "float32"
    ranks = attnkit.parallel.Ranks(tensor=group)
    layer = attnkit.load_layer(path, 1, device="cpu", dtype=dtype, ranks=ranks)
    return layer, layer.new_cache(tokens=9)


try:
    layer, cache = load()
    if how == "skip":  # the second goes on to a layer whose sum has the same size
        later = load()
        if rank == 1:
            with contextlib.suppress(ValueError):
                layer(None, cache)
            layer, cache = later
    if does("silence"):
        time.sleep(TIMEOUT + 1)
        raise TimeoutError("overslept")
    shape = (3 if does("length") else 2, 5 if does("width") else layer.hidden_size)
    layer(np.ones(shape, np.float32), cache)
except (ValueError, RuntimeError, TimeoutError) as error:
    os.write(1, f"rank {rank} got {error!r}\n".encode())
if library == "gloo":
    # Gloo's thread may still be freeing the failed collective while Python shuts down. That aborts
    # with plain torch too, and torchrun then kills the other rank before it has printed.
    os._exit(0)
