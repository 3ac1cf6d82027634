"""The jobs whose files commit 1787275 wrote. As a program, it writes them into the working directory."""

import dataclasses
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

FILES = Path(__file__).parent / "data/1787275"

_SMALL = """--portable-cpu --num-layers 1 --hidden-size 8 --num-attention-heads 2 --ffn-hidden-size 8
    --make-vocab-size-divisible-by 32 --disable-bias-linear --hidden-dropout 0.1 --global-batch-size 4
    --train-iters 4"""
_TRAINER = f"pretrain {_SMALL} --seq-length 8 --vocab-size 32"
_SCRIPT = f"run pretrain_script.py {_SMALL} --vocab-size 31 --eval-iters 1 --eval-interval 2"
_INVARIANT = "--layout-invariant --use-distributed-optimizer"
_MOE = "--num-experts 2 --moe-token-dispatcher-type alltoall --moe-aux-loss-coeff 0.01"
_EP2 = "--nproc 2 --expert-model-parallel-size 2"
_RESHARDABLE = "--dist-ckpt-optim-fully-reshardable"


@dataclasses.dataclass(frozen=True)
class Job:
    """It was saved after step 2 on `layout`, and that commit continues it on each of `resumes`."""

    command: str
    layout: str
    resumes: tuple[str, ...]


JOBS = {
    "moe": Job(f"{_TRAINER} {_INVARIANT} {_MOE} --trace-steps 2:3", _EP2, (_EP2, "--nproc 1")),
    "tp2": Job(
        f"{_TRAINER} --reference-layout tp=2", "--nproc 2 --tensor-model-parallel-size 2", ("--nproc 1",)
    ),
    "script_streams": Job(f"{_SCRIPT} --deterministic-collectives", "--nproc 2", ("--nproc 2",)),
    "script_moe": Job(f"{_SCRIPT} {_INVARIANT} {_MOE}", _EP2, (_EP2,)),
    "script_reshardable": Job(f"{_SCRIPT} {_INVARIANT} {_RESHARDABLE}", "--nproc 2", ("--nproc 1",)),
}
PLANTED = "run planted.py --deterministic-mode --portable-cpu --trace-operators 2:1"
CAPTURE = f"{_TRAINER} --deterministic-mode --train-iters 2 --capture 2:decoder.layers.0.mlp"
CHECK = "check --json --nproc 5 --global-batch-size 20 --micro-batch-size 1 --reference-layout dp=4"


def folders(name):
    return f"--run-dir {name}/stopped --save {name}/saves --save-interval 2"


def write():
    def run(command, **options):
        return subprocess.run([sys.executable, "-m", "megatron_det", *command.split()], **options)

    programs = [shutil.copy(FILES / name, ".") for name in ("planted.py", "examples/pretrain_script.py")]
    for name, job in JOBS.items():
        if not name.startswith("script") or importlib.util.find_spec("megatron.training"):
            run(f"{job.command} {job.layout} --run-dir {name}/whole", check=True)
            run(f"{job.command} {job.layout} {folders(name)} --exit-interval 2", check=True)
    run(f"{PLANTED} --run-dir planted/right", check=True)
    run(f"{PLANTED} --run-dir planted/off --off", check=True)
    run(f"{CAPTURE} --run-dir captured", check=True)
    Path("check.json").write_bytes(run(CHECK, capture_output=True).stdout)
    for path in [*map(Path, programs), *Path().rglob("*.lock")]:
        path.unlink()


if __name__ == "__main__":
    write()
