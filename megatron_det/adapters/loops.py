"""The hooks that `megatron.training` and Megatron-Bridge share, since Bridge's loop grew out of the other."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from megatron_det.checkpoints import data_identity
from megatron_det.checkpoints.continuity import State
from megatron_det.compat.patches import Call, Given
from megatron_det.runtime.run import Run


def pretrain(run: Run, call: Call, given: Given) -> Any:
    with run.closing():
        return call()


def build_train_valid_test_datasets(run: Run, call: Call, given: Given) -> Any:
    datasets = call()
    if datasets[0] is not None:  # a later virtual stage may have none
        run.has_data(lambda job: data_identity.of_dataset(datasets[0], job.settings))
    return datasets


def build_train_valid_test_data_loaders(run: Run, call: Call, given: Given) -> Any:
    loaders = call()
    run.has_loaders(*loaders)
    return loaders


def calc_params_l2_norm(run: Run, call: Call, given: Given) -> float:
    return run.params_norm(call)


def evaluate(run: Run, call: Call, given: Given) -> Any:
    with run.evaluating(given["model"]) as losses:
        result = call()
        losses.update(result[0] or {})  # None when --exit-duration-in-mins cut it short
    return result


def aside(run: Run, call: Call, given: Given) -> Any:
    with run.aside():
        return call()


def load(run: Run, state: State, call: Call) -> Any:
    results = []

    def read() -> int:
        results.append(call())
        return int(results[0][0])

    run.load(state, read)
    return results[0]


def log(run: Run, step: int, call: Call, given: Given, more: Mapping[str, Any]) -> Any:
    """Around `training_log`. `more` are what the last rank alone logs."""
    from megatron.core.num_microbatches_calculator import get_current_running_global_batch_size

    result = aside(run, call, given)
    if run.recording:
        counted = run.job.log_num_zeros_in_grad and given["num_zeros_in_grad"] is not None
        metrics = {
            **given["loss_dict"],
            "grad-norm": given["grad_norm"],
            "params-norm": given["params_norm"],
            "num-zeros": int(given["num_zeros_in_grad"]) if counted else None,
            "learning-rate": given["learning_rate"],
            "loss-scale": given["loss_scale"],
            "batch-size": get_current_running_global_batch_size(),
        }
        run.step(step, {**metrics, **(more if dist.get_rank() == dist.get_world_size() - 1 else {})})
    return result


def evaluation(run: Run, step: int, call: Call, given: Given) -> Any:
    """Around `evaluate_and_print_results`, whose prefix names the set only after the last step."""
    if not run.is_configured:
        return call()
    name = "test" if "test set" in str(given["prefix"]) else "validation"
    with run.evaluation(given["model"], step, name, is_final=" set" in str(given["prefix"])):
        return call()
