"""Applying the table of environment rules to one environment."""

import os
from collections.abc import Mapping

from megatron_det.guarantee import Guarantee
from megatron_det.rules.machine import Machine
from megatron_det.rules.nccl_conf import Entry, read_conf
from megatron_det.rules.report import Finding, Verdict
from megatron_det.rules.variables import NUMERICS_VARIABLES, RULES, Context, Rule


def check_environment(
    env: Mapping[str, str], guarantee: Guarantee, machine: Machine | None = None
) -> list[Finding]:
    """One finding for each rule, then one for each line of a conf file that NCCL skips.

    A default can be too late only for `os.environ`: any other mapping is for a process yet to start.
    """
    context = Context(env, guarantee, machine or Machine.detect(env))
    conf, skipped = read_conf(env, rocm=context.machine.rocm)
    return [*(_check(rule, conf.get(rule.name), context) for rule in RULES), *skipped]


def _check(rule: Rule, entry: Entry | None, context: Context) -> Finding:
    name = rule.name
    if name in context.env:
        value, source, export = context.env[name], "environment", False
    elif entry:
        # Exported, because torch and Megatron put their own default over a variable that they find unset.
        value, source, export = entry.value, str(entry.path), rule.default is not None
    elif rule.default is not None and rule.default_where(context.machine):
        value, source, export = rule.default, "default", True
    else:
        return Finding(name, None, "unset", *(rule.if_unset(context) or (Verdict.OK, "")))

    verdict, text = rule.objection(value, context) or (Verdict.OK, "")
    unseen = export and not (entry and entry.as_written) and verdict is not Verdict.REFUSED
    if unseen and context.env is os.environ and rule.deadline and rule.deadline.passed():
        if rule.optional_from and context.guarantee >= rule.optional_from:
            return Finding(name, None, "unset")
        text = (
            f"it is too late to set it, because {rule.deadline.event}. "
            f"Call enable_deterministic_mode() before that, or export {name}={value}."
        )
        return Finding(name, None, "unset", Verdict.REFUSED, text)
    return Finding(name, value, source, verdict, text, export)


def numerics_environment(env: Mapping[str, str] | None = None) -> dict[str, str]:
    """The variables that affect numerics and are set, in `env` or NCCL's conf files. None holds a secret."""
    env = os.environ if env is None else env
    conf, _ = read_conf(env, rocm=Machine.detect(env).rocm)
    values = {**{name: entry.value for name, entry in conf.items()}, **env}
    return {name: values[name] for name in NUMERICS_VARIABLES if name in values}
