"""One layer on the processes that torchrun starts, checked against the layer on one of them.

torchrun --standalone --nproc-per-node 4 examples/many_ranks.py MODEL --layer 0 --tp 2 --pcp 2
"""

import argparse
import datetime
import os

import torch
import torch.distributed as dist

import attnkit

TOKENS = 300


def join_groups(tp: int, pcp: int, dcp: int) -> attnkit.parallel.Ranks:
    """Tensor ranks are neighbours, and a decode group is part of a tensor group."""

    def own_group(size: int, stride: int) -> dist.ProcessGroup | None:
        if size == 1:
            return None
        members = torch.arange(tp * pcp).view(-1, size, stride).transpose(1, 2).flatten(0, 1)
        group: dist.ProcessGroup = dist.new_subgroups_by_enumeration(members.tolist())[0]
        return group

    return attnkit.parallel.Ranks(
        tensor=own_group(tp, 1), prefill=own_group(pcp, tp), decode=own_group(dcp, 1)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--layer", type=int, default=0)
    for flag in ("--tp", "--pcp", "--dcp"):
        parser.add_argument(flag, type=int, default=1)
    args = parser.parse_args()
    if int(os.environ.get("WORLD_SIZE", "0")) != args.tp * args.pcp or args.tp % args.dcp:
        parser.error("torchrun must start --tp times --pcp processes, and --dcp must divide --tp")

    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu"
    dtype = torch.bfloat16 if on_gpus else torch.float32
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo", timeout=datetime.timedelta(seconds=60))

    ranks = join_groups(args.tp, args.pcp, args.dcp)
    layer = attnkit.load_layer(args.model, args.layer, device=device, dtype=dtype, ranks=ranks)
    torch.manual_seed(0)  # the same input on every rank
    x = torch.randn(TOKENS + 1, layer.hidden_size).to(device, dtype)

    cache = layer.new_cache(tokens=TOKENS + 1)
    pieces = layer.cut([TOKENS]) if args.pcp > 1 else None
    rows = pieces.rows.tolist() if pieces else list(range(TOKENS))
    y = torch.cat([layer(x[rows], cache, pieces), layer(x[TOKENS:], cache)])

    alone = attnkit.load_layer(args.model, args.layer, device=device, dtype=dtype)
    expected = alone(x, alone.new_cache(tokens=TOKENS + 1))[[*rows, TOKENS]].float()
    error = (y - expected).norm() / expected.norm()
    print(f"rank {dist.get_rank()}: {len(y)} rows on {device}, error {error:.1e}\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
