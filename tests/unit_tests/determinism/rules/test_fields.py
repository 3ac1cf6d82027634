import ast
import dataclasses
import importlib
import inspect
import re
import warnings
from argparse import Namespace
from pathlib import Path

import pytest

from megatron_det import determinism
from megatron_det.compat.megatron import scripts
from megatron_det.cpu import startup
from megatron_det.guarantee import Guarantee
from megatron_det.rules import fields, resumes
from megatron_det.rules.features import FEATURES
from megatron_det.rules.traps import TRAPS

ADVICE = (
    "read what these do, list them in rules/field_names.py, and add a row for any that can break a guarantee"
)


@pytest.fixture(scope="module")
def core():
    startup.prepare()
    return importlib.import_module("megatron.core")


def test_every_field_of_megatrons_config_classes_is_classified(core):
    bases = r"(Transformer|ModelParallel|DistributedDataParallel|Optimizer)"
    root, found = Path(core.__path__[0]), set()
    for path in root.rglob("*.py"):
        for name in re.findall(rf"^class (\w+)\(.*{bases}Config\b", path.read_text("utf-8"), re.MULTILINE):
            module = ".".join(("megatron.core", *path.relative_to(root).with_suffix("").parts))
            found |= {f.name for f in dataclasses.fields(getattr(importlib.import_module(module), name[0]))}
    found |= {f.name for f in dataclasses.fields(core.optimizer.OptimizerConfig)}
    assert found >= {"kv_lora_rank", "bucket_size", "adam_eps", "sequence_parallel"}
    assert found - fields.KNOWN == set(), ADVICE


@pytest.mark.needs("megatron.training")
def test_every_argument_and_whatever_validation_adds_is_classified(core):
    from megatron.training import arguments

    added = {
        node.attr
        for node in ast.walk(ast.parse(inspect.getsource(arguments)))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if getattr(node.value, "id", "") == "args"
    }
    assert "data_parallel_size" in added
    assert {*scripts.argument_defaults(), *added} - fields.KNOWN == set(), ADVICE


def test_each_field_has_one_kind_and_rows_read_only_known_fields():
    kinds = fields.NEUTRAL, fields.ARITHMETIC, fields.SHARDING, fields.LAYOUT, fields.BUCKETS
    assert sum(map(len, kinds)) == len(fields.KNOWN)
    assert resumes.ONLY_AT_THE_START | resumes.RANK_PLACEMENT | {*resumes.SCHEDULE_LENGTHS} <= fields.KNOWN
    assert {name for row in (*FEATURES, *TRAPS) for name in row.when.reads} <= fields.KNOWN


def test_a_stronger_guarantee_leaves_fewer_fields_to_decide_bits():
    always = {"lr", "tensor_model_parallel_size"}
    some = always | {"log_interval", "data_parallel_size", "ddp_bucket_size"}
    assert some & fields.deciding_bits(Guarantee.COLLECTIVES) == some - {"log_interval"}
    replicated = fields.deciding_bits(Guarantee.COLLECTIVES, distributed_optimizer=False)
    assert some & replicated == always | {"data_parallel_size"}
    assert some & fields.deciding_bits(Guarantee.LAYOUT) == always


def test_an_unknown_field_of_megatrons_warns_once_and_the_users_own_never(core, fresh_torch):
    new_fields = [("novel", int, 0), ("unused", list, dataclasses.field(default_factory=list))]
    newer = dataclasses.make_dataclass("Newer", new_fields, bases=(core.optimizer.OptimizerConfig,))
    newer.__module__ = "megatron.core.optimizer"
    users = dataclasses.make_dataclass("Users", [("mine", int, 0)], bases=(newer,))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        determinism.enable_deterministic_mode(users(mine=1), Namespace(novel=1, mine=1))
        assert not caught
        determinism.enable_deterministic_mode(users(novel=1), newer(novel=1))
        determinism.warn_of_unknown_arguments(Namespace(novel=1, flag=2, mine=1), {"novel": 0, "flag": 0})
    named = [str(warning.message).partition(":")[0] for warning in caught]
    assert named == ["novel=1 (from Users)", "flag=2 (from arguments)"]
