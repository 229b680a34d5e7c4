"""Ranks as real processes on loopback, started by mpirun and by torchrun."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import attnkit
import sparse_models
from oracle import LIMITS, assert_close

HERE = Path(__file__).parent
PACKAGE = Path(attnkit._core.__file__).parent
ENVIRONMENT = os.environ | {
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_btl": "self,tcp",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}


def start(*command):
    return subprocess.run(
        list(map(str, command)), env=ENVIRONMENT, capture_output=True, text=True, timeout=120
    )


def mpirun(count, *command):
    if not (shutil.which("mpirun") and (PACKAGE / "libattnkit_mpi.so").exists()):
        assert os.environ.get("ATTNKIT_REQUIRE_MPI") != "1", "mpirun or the MPI build is missing"
        pytest.skip("no MPI")
    return start("mpirun", "--oversubscribe", "-n", count, *command)


def torchrun(count, *script):
    address = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = [sys.executable, "-m", "torch.distributed.run", *address]
    return start(*launcher, f"--nproc-per-node={count}", *script)


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return sparse_models.Saved("deepseek", tmp_path_factory.mktemp("deepseek"))


def run_command(model, x, folder, flags):
    save_file({"input": x}, folder / "in")
    files = ["--input", folder / "in", "--output", folder / "out"]
    return [PACKAGE / "bin" / "attnkit", "run", model.folder, "--layer", 1, *files, *flags.split()]


@pytest.mark.parametrize(("count", "flags"), [(0, "--tp 2 --pcp 2"), (4, "--tp 2 --pcp 2")])
def test_the_command_on_gdn(gdn, tmp_path, count, flags):
    command = run_command(gdn, gdn.input(50), tmp_path, f"{flags} --chunks 31,1,2")
    done = mpirun(count, *command) if count else start(*command)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(f"4 ranks as {'MPI processes' if count else 'threads'}") == 1
    assert_close(load_file(tmp_path / "out")["output"], gdn.expected(50).output, "float32")


@pytest.mark.parametrize(
    ("count", "flags"), [(3, "--tp 3 --dcp 3"), (2, "--pcp 2"), (2, "--pcp 2 --dcp 2")]
)
def test_the_command_on_sparse_mla(deepseek, tmp_path, count, flags):
    results = []
    for launch, ranks in ((start, ""), (lambda *it: mpirun(count, *it), flags)):
        done = launch(*run_command(deepseek, deepseek.x, tmp_path, f"{ranks} --chunks 70,1"))
        assert done.returncode == 0, done.stderr
        results.append({name: it.clone() for name, it in load_file(tmp_path / "out").items()})
    assert torch.equal(results[1]["topk_indices"], results[0]["topk_indices"])
    assert_close(results[1]["output"], results[0]["output"], "float32")


@pytest.mark.parametrize(
    ("count", "flags", "cause"),
    [(3, "--tp 3", "linear_num_key_heads"), (2, "--tp 4", "takes 4 ranks, but 2 processes")],
)
def test_every_process_of_the_command_names_a_wrong_count(gdn, tmp_path, count, flags, cause):
    done = mpirun(count, *run_command(gdn, gdn.input(5), tmp_path, flags))
    assert done.returncode == 1
    assert done.stderr.count(cause) == count, done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("family", "count", "flags"), [("gdn", 4, "--tp 2 --pcp 2"), ("deepseek", 3, "--tp 3 --dcp 3")]
)
def test_the_torchrun_example(request, family, count, flags):
    example = HERE.parents[1] / "examples" / "many_ranks.py"
    folder = request.getfixturevalue(family).folder
    done = torchrun(count, example, folder, "--layer", 1, *flags.split())
    assert done.returncode == 0, done.stderr
    errors = [float(it) for it in re.findall(r"error (\S+)", done.stdout)]
    assert len(errors) == count
    assert all(error <= LIMITS["float32"] for error in errors), done.stdout


@pytest.mark.parametrize(
    ("library", "how", "first_rank_hears"),
    [
        ("mpi", "settings", "rank 0 has dtype f32, but rank 1 has dtype f16"),
        ("mpi", "length", "the ranks' calls differ"),
        ("mpi", "width", "rank 1 failed: .*hidden_size"),
        ("mpi", "silence", "did not answer within 3 s"),
        ("gloo", "path", "rank 1 failed: .*/none"),
        ("gloo", "skip", "RuntimeError"),
        ("gloo", "length", "the ranks' calls differ"),
        ("gloo", "silence", "Timed out waiting 3000ms"),
    ],
)
def test_a_failing_process_makes_the_other_fail(gdn, library, how, first_rank_hears):
    script = [HERE / "failing_rank.py", library, gdn.folder, how]
    done = mpirun(2, sys.executable, *script) if library == "mpi" else torchrun(2, *script)
    assert re.search(f"rank 0 got .*{first_rank_hears}", done.stdout), done.stdout + done.stderr
    assert "rank 1 got" in done.stdout
