"""The rates that Megatron's optimizer and schedule really use. Loading a checkpoint overwrites them."""

from typing import Any

# An argument's name, and the schedule's. The schedule counts samples where the arguments may count steps.
_SCHEDULE = {
    "lr_decay_style": "lr_decay_style",
    "start_weight_decay": "start_wd",
    "end_weight_decay": "end_wd",
    "weight_decay_incr_style": "wd_incr_style",
    "lr_decay_steps": "lr_decay_steps",
    "lr_warmup_steps": "lr_warmup_steps",
    "wd_incr_steps": "wd_incr_steps",
}
_GROUP = {"lr": "max_lr", "min_lr": "min_lr", "adam_eps": "eps", "sgd_momentum": "momentum"}
OF_THE_SCHEDULE = frozenset({*_SCHEDULE, "lr", "min_lr"})


def in_use(schedule: Any) -> dict[str, Any]:
    """By the names of Megatron's arguments. The rates are those of the parameters with no override."""
    if schedule is None:
        return {}
    found = {name: getattr(schedule, attribute) for name, attribute in _SCHEDULE.items()}
    for group in schedule.optimizer.param_groups:
        if group.get("default_config", True):
            found |= {name: group[key] for name, key in _GROUP.items() if key in group}
            found |= zip(("adam_beta1", "adam_beta2"), group.get("betas", ()), strict=False)
    return found


def lengths(schedule: Any) -> dict[str, Any]:
    """What the schedule derives from the arguments. A length over which nothing changes is None."""
    if schedule is None:
        return {}
    groups = schedule.optimizer.param_groups
    rates = {group.get("max_lr") for group in groups if not group.get("default_config", True)}
    return {
        "lr_warmup_steps": schedule.lr_warmup_steps,
        "lr_decay_steps": None if schedule.lr_decay_style == "constant" else schedule.lr_decay_steps,
        "wd_incr_steps": None if schedule.wd_incr_style == "constant" else schedule.wd_incr_steps,
        "overridden_lrs": sorted(rates - {None}),
    }
