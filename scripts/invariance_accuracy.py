"""Train on real text, with dropout: does --layout-invariant track the ordinary mode within its spread?"""

import statistics
import sys
from pathlib import Path

from megatron_det.cli.output import print_table
from megatron_det.launch import launcher
from megatron_det.trainer.arguments import parse_arguments

STEPS, WINDOW, SEEDS = 200, 40, (1, 2, 3, 4)
FLAGS = "--num-layers 2 --seq-length 32 --micro-batch-size 4 --global-batch-size 12 --hidden-dropout 0.1"


def mean_losses(guarantee: str, seed: int) -> list[float]:
    from megatron_det.trainer.trainer import Trainer

    text = str(Path(__file__).parents[1] / "LICENSE")
    trainer = Trainer(parse_arguments([*FLAGS.split(), guarantee, "--seed", str(seed), "--data-path", text]))
    means = [
        statistics.mean(trainer.step()["lm loss"] for _ in range(WINDOW)) for _ in range(STEPS // WINDOW)
    ]
    trainer.close()
    return means


def compare() -> int:
    ordinary = list(zip(*(mean_losses("--deterministic-mode", seed) for seed in SEEDS), strict=True))
    invariant = mean_losses("--layout-invariant", SEEDS[0])
    rows, within = [], True
    for index, (seeds, ours) in enumerate(zip(ordinary, invariant, strict=True)):
        gap, spread = abs(ours - seeds[0]), max(seeds) - min(seeds)
        within &= gap <= spread
        rows.append(
            [
                f"{index * WINDOW + 1}-{(index + 1) * WINDOW}",
                *(f"{x:.4f}" for x in (seeds[0], ours, gap, spread)),
            ]
        )
    print_table(["steps", "ordinary", "invariant", "gap", f"spread over {len(SEEDS)} seeds"], rows)
    return 0 if within else 1


if __name__ == "__main__":
    sys.exit(launcher.run_job(compare, (), 1, backend="native"))
