"""Deterministic mode: validate, reject, switch on. The rules themselves are the tables in `rules/`."""

import argparse
import os
import types
import warnings
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

from megatron_det.compat import stack, started
from megatron_det.compat.megatron import autotune, expert_sums
from megatron_det.compat.patches import Patches
from megatron_det.errors import DeterminismWarning, InputError
from megatron_det.guarantee import Guarantee
from megatron_det.rules import agreement
from megatron_det.rules.environment import check_environment
from megatron_det.rules.features import check_features
from megatron_det.rules.fields import UNEXAMINED, check_fields
from megatron_det.rules.machine import has_gpu
from megatron_det.rules.report import Finding, Report, Verdict
from megatron_det.rules.traps import check_traps
from megatron_det.rules.variables import RULES

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_enabled = Guarantee.NONE
_patches = Patches()
_defaults: set[str] = set()  # the variables that the mode has set
_unknown_fields: set[str] = set()  # those that have had their warning


def enable_deterministic_mode(args: object = None, *more_configs: object) -> None:
    """Check the environment and the configs against the guarantee that they ask for, and switch it on.

    Each config is a Namespace, one of Megatron's config objects, or anything with some of their attributes.
    Configs that have no flags for the stronger guarantees are held to the guarantee already in force.
    Call it before using the GPU or building the model. It is idempotent.
    Once torch.distributed is initialised every rank must call it, and the ranks compare their settings.

    Raises:
        DeterminismError: with every violation. Nothing has been changed.
    """
    global _enabled
    import torch
    import torch.utils.deterministic

    from megatron_det.compat.torch import compiled, cublas

    configs = [config for config in (args, *more_configs) if config is not None]
    report = check(*configs)
    if _is_distributed():
        settings = agreement.launch_settings({**os.environ, **report.defaults}, report.guarantee)
        agreement.compare(settings, report.messages(Verdict.REFUSED), None)
    report.raise_if_refused()
    _warn(_new_warnings(report.findings))
    if torch.backends.cudnn.benchmark:
        _warn(["torch.backends.cudnn.benchmark picks kernels by timing them, and is now off."])

    os.environ.update(report.defaults)
    _defaults.update(report.defaults)
    config: Any
    for config in filter(_needs_flag, configs):
        config.deterministic_mode = True
    torch.use_deterministic_algorithms(True)
    compiled.deterministic_on_every_thread(_patches)
    # Filling every torch.empty costs a kernel launch, and changes no bit of a correct program.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.deterministic = True
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"].split(",")[0]))
    autotune.pin_triton_kernels(_patches)
    if stack.gpu_in_use():  # The CPU layer compiles none of Megatron's functions.
        from megatron_det.compat.torch import static_sums

        expert_sums.run_eagerly(_patches)
        static_sums.install(_patches)
        cublas.hide_a_redundant_variable(_patches)
    _enabled = report.guarantee


def save_mode() -> Callable[[], None]:
    """The result puts back all that `enable_deterministic_mode` sets, as it is now."""
    import torch
    import torch.utils.deterministic

    enabled, threads, env = _enabled, torch.get_num_threads(), dict(os.environ)
    is_on = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    flags = [
        (owner, name, getattr(owner, name))
        for owner, name in (
            (torch.utils.deterministic, "fill_uninitialized_memory"),
            (torch.backends.cudnn, "benchmark"),
            (torch.backends.cudnn, "deterministic"),
        )
    ]

    def restore() -> None:
        global _enabled
        _enabled = enabled
        torch.use_deterministic_algorithms(is_on, warn_only=warn_only)
        torch.set_num_threads(threads)
        for flag in flags:
            setattr(*flag)
        # What the process has already read stays, or it would be too late to set it for another run.
        read = {rule.name for rule in RULES if rule.deadline and rule.deadline.passed()}
        for name in _defaults - env.keys() - read:
            os.environ.pop(name, None)
        if not enabled:
            _patches.undo()

    return restore


def apply_determinism_to_args(args: object) -> None:
    """Megatron-LM's name for `enable_deterministic_mode`."""
    enable_deterministic_mode(args)


def apply_determinism_env(env: MutableMapping[str, str], guarantee: Guarantee = Guarantee.MODE) -> None:
    """Validate `env`, then fill in the defaults. On `DeterminismError` it is left as it was."""
    report = Report(guarantee, tuple(check_environment(env, guarantee)))
    report.raise_if_refused()
    _warn(report.messages(Verdict.WARNING))
    env.update(report.defaults)


def check(
    *configs: object,
    env: Mapping[str, str] | None = None,
    gpu: bool | None = None,
    parser_defaults: Mapping[str, object] | None = None,
) -> Report:
    """What `enable_deterministic_mode` would find. It changes nothing, and does not import torch.

    `gpu` says whether the job will run on GPUs. By default it does if this machine has one.
    `parser_defaults` are those of megatron.training's parser, if one of the configs came from it.
    """
    for config in configs:
        if isinstance(config, dict | list | tuple | str | int):
            raise InputError(
                f"a {type(config).__name__} has no settings as attributes, so none would be checked. "
                "Pass a Namespace or a config object, such as argparse.Namespace(**settings)."
            )
    guarantee = max([Guarantee.MODE, *map(Guarantee.of, configs)])
    stronger = (Guarantee.COLLECTIVES, Guarantee.LAYOUT)
    if not any(hasattr(config, level.attribute) for config in configs for level in stronger):
        guarantee = max(guarantee, guarantee_in_force())
    env = os.environ if env is None else env
    gpu = has_gpu(env) if gpu is None else gpu
    findings = [
        *check_environment(env, guarantee),
        *check_features(configs, guarantee, gpu=gpu),
        *check_traps(configs, env),
        *check_fields(configs, parser_defaults or {}),
        *filter(None, map(_cannot_take_flag, configs)),
    ]
    return Report(guarantee, tuple(findings))


def warn_of_unknown_arguments(args: object, parser_defaults: Mapping[str, object]) -> None:
    """For megatron.training's arguments, which do not carry their defaults as a config does."""
    _warn(_new_warnings(check_fields([args], parser_defaults)))


def guarantee_in_force() -> Guarantee:
    """The guarantee last enabled in this process, unless torch's flag has been switched off since."""
    if not _enabled:
        return Guarantee.NONE
    import torch

    strict = not torch.is_deterministic_algorithms_warn_only_enabled()
    return _enabled if strict and torch.are_deterministic_algorithms_enabled() else Guarantee.NONE


def check_ranks_agree(group: "ProcessGroup | None" = None) -> None:
    """Compare the settings of `group`'s ranks (by default, of all). Each of them must call it.

    Raises:
        DeterminismError: on every rank of the group, naming the global ranks that differ.
    """
    if _is_distributed():
        settings = agreement.launch_settings(os.environ, guarantee_in_force())
        agreement.compare({**settings, **agreement.pinned_settings()}, (), group)


def _is_distributed() -> bool:
    import torch.distributed as dist

    # The "fake" backend plays one rank of a job whose other ranks do not exist.
    return dist.is_available() and dist.is_initialized() and dist.get_backend() != "fake"


def _needs_flag(config: object) -> bool:
    return not getattr(
        config, "deterministic_mode", not isinstance(config, argparse.Namespace | types.SimpleNamespace)
    )


def _cannot_take_flag(config: object) -> Finding | None:
    if not _needs_flag(config):
        return None
    if getattr(getattr(config, "__dataclass_params__", None), "frozen", False):
        text = "it is frozen. Create it with deterministic_mode=True."
    elif started.model_is_built_from(config):
        text = "a model was built from it, and has chosen its kernels. Enable deterministic mode before that."
    else:
        return None
    return Finding("deterministic_mode", "False", type(config).__name__, Verdict.REFUSED, text)


def _new_warnings(findings: Iterable[Finding]) -> list[str]:
    """An unknown field is reported once, though the arguments and several configs may have it."""
    new = [
        found for found in findings if found.verdict is Verdict.WARNING and found.name not in _unknown_fields
    ]
    _unknown_fields.update(found.name for found in new if found.text == UNEXAMINED)
    return [found.message for found in new]


def _warn(messages: list[str]) -> None:
    if os.environ.get("LOCAL_RANK", "0") == "0":  # once for each node
        for message in messages:
            warnings.warn(message, DeterminismWarning, stacklevel=3)
