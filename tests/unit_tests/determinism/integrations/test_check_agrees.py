"""`run` takes what `check` accepts, and refuses what it refuses.

With MEGATRON_LM set to a checkout, the walk is over its functional cases, and otherwise over our recipes.
Its BERT and T5 scripts need Transformer Engine.
"""

import collections
import json
import os
import re
import sys
import types
from pathlib import Path

import pytest

from megatron_det.golden import case_file
from megatron_det.guarantee import Guarantee
from megatron_det.preflight.job_verdicts import GUARANTEES

from ..release import shell
from ..transformer_engine import recipes
from .test_check_command import verdicts
from .test_examples import SCRIPT, needs_training

pytestmark = needs_training

CHECKOUT = os.environ.get("MEGATRON_LM")
STARTED = 77
ITS_SCRIPT = {
    **dict.fromkeys(("gpt", "moe", "mixtral"), "pretrain_gpt.py"),
    **dict.fromkeys(("hybrid", "nemotron"), "pretrain_hybrid.py"),
    "bert": "examples/bert/pretrain_bert.py",
    "t5": "examples/t5/pretrain_t5.py",
    "multimodal-llava": "pretrain_vlm.py",
}
# It ends in the built model, with no step. `{edit}` may change its config, and `{provider}` is its model.
OWN_SCRIPT = """
import os, sys
from megatron.core.models.bert.bert_layer_specs import bert_layer_local_spec
from megatron.core.models.bert.bert_model import BertModel
from megatron.core.models.T5 import T5Model, t5_spec
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from pretrain_script import *

def provider(pre_process=True, post_process=True, config=None, **others):
    sizes = dict(vocab_size=256, max_sequence_length=16)
    return {provider}

sys.argv[1:1] = (DEFAULTS + PLAIN_LAYERS).split()
args = parse_and_validate_args()
config = pretrain_cfg_container_from_args(args, gpt_config_from_args(args))
{edit}
set_run_config(config)
pretrain(config, datasets, ModelType.encoder_or_decoder, lambda *_: os._exit(77), provider)
"""
GPT = "GPTModel(config, gpt_layer_specs.get_gpt_layer_local_spec(), **sizes)"
BERT = "BertModel(config, 0, bert_layer_local_spec, add_binary_head=False, **sizes)"
T5 = (
    "T5Model(config, config, t5_spec.get_t5_encoder_with_local_block_spec(4), "
    "t5_spec.get_t5_decoder_with_local_block_spec(4), **sizes)"
)


@pytest.fixture(scope="module")
def forked():
    with shell.started() as call:
        yield call


class Unusable(AssertionError):
    """`check` gave no verdict."""


def check(forked, folder, *words, variables=()):
    _, printed = forked(folder, _with_variables, dict(variables), shell.command, ["check", "--json", *words])
    start = printed.find('{\n  "format_version"')
    if start < 0:
        raise Unusable(printed)
    return json.JSONDecoder().raw_decode(printed, start)[0]["jobs"][0]


def _with_variables(variables, function, *args):
    os.environ.update(variables)
    return function(*args)


@pytest.mark.parametrize(
    ("provider", "edit", "expected", "cause"),
    [
        (GPT, "", "accepted", ""),
        (BERT, "", "refused", "and got BertModel"),
        (T5, "", "refused", "and got T5Model"),
        (GPT, "config.model.transformer.cross_entropy_loss_fusion = True", "refused", "cross-entropy fusion"),
    ],
    ids=["gpt", "bert", "t5", "edited config"],
)
def test_a_scripts_model_and_config_get_the_verdict_of_a_real_run(
    forked, tmp_path, provider, edit, expected, cause
):
    (tmp_path / "pretrain_script.py").write_text(Path(SCRIPT).read_text())
    (tmp_path / "own.py").write_text(OWN_SCRIPT.format(provider=provider, edit=edit))
    job = check(forked, tmp_path, "own.py", "--layout-invariant")
    assert verdicts(job)[-1] == expected and cause in json.dumps(job["guarantees"]["layout-invariant"])
    assert sorted(os.listdir(tmp_path)) == ["own.py", "pretrain_script.py"]
    status, printed = forked(tmp_path, shell.command, ["run", "own.py", "--layout-invariant"])
    if expected == "refused":
        assert status == 2 and cause in printed, printed
    else:
        assert status == STARTED or f"status {STARTED}" in printed, printed


def _run_until_the_ranks_meet(ranks, words):
    """`run` as the first rank of a job on a cluster, whose GPUs, libraries and tokenizer are stood in for."""
    from megatron.training import global_vars

    from megatron_det import determinism
    from megatron_det.adapters import megatron_training
    from megatron_det.compat import stack
    from megatron_det.compat.megatron import scripts
    from megatron_det.compat.patches import Patches
    from megatron_det.preflight import dry_run
    from megatron_det.runtime import configuration

    def pretrain(call, given):
        config = given["cfg_container"]
        getattr(config, "finalize", lambda: None)()
        # As `run` does before the first step.
        determinism.enable_deterministic_mode(
            getattr(config.model, "transformer", None), config.ddp, config.optimizer
        )
        os._exit(STARTED)

    def without_services(call, given):
        given["args"].padded_vocab_size = given["args"].padded_vocab_size or 1024
        global_vars.set_args(given["args"])

    patches = Patches()
    dry_run.assume_a_node(patches)
    dry_run.answer_for_a_node(patches)
    on_a_gpu = {"gpu_in_use": lambda: True, "refuse_a_hidden_engine": lambda: None}
    for module in (megatron_training, configuration):
        patches.set(module, "stack", types.SimpleNamespace(**vars(stack) | on_a_gpu))
    scripts.hook(patches, "pretrain", pretrain)
    scripts.hook(patches, "set_global_variables", without_services, module="global_vars")
    scripts.skip_help_texts(patches)
    os.environ.update(RANK="0", WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    return shell.command(["run", *words])


def _jobs(folder):
    """The name, script, flags, variables and ranks of each."""
    if not CHECKOUT:
        for name, recipe in recipes.RECIPES.items():
            flags = f"{recipes.ENGINE} {recipe.model} {recipe.layout}".split()
            yield name, SCRIPT, flags, recipe.env, recipe.ranks
        for flags in ("--cross-entropy-loss-fusion", "--dataloader-type cyclic", "--global-batch-size 10"):
            yield flags, SCRIPT, flags.split(), {}, 2
        return
    for family, script in ITS_SCRIPT.items():
        for path in sorted(Path(CHECKOUT, "tests/functional_tests/test_cases", family).rglob(case_file.FILE)):
            if not isinstance(case := case_file.load_training(path), str):
                places = dict.fromkeys(re.findall(r"\$\{(\w+_(?:PATH|DIR))\}", path.read_text()), str(folder))
                variables, given = case.expand(places, placeholders=True)
                given.pop("--deterministic-mode", None)
                flags = [word for flag, values in given.items() for word in (flag, *values)]
                yield case.name, str(Path(CHECKOUT, script)), flags, variables, None


@pytest.mark.timeout(3600)
def test_no_job_gets_another_verdict_from_run(tmp_path):
    counts, disagreements = collections.Counter(), []
    with shell.started(*filter(None, [CHECKOUT])) as forked:
        for name, script, flags, variables, ranks in _jobs(tmp_path):
            known = len(disagreements)
            nproc = ["--nproc", str(ranks)] if ranks else []
            try:
                job = check(forked, tmp_path, script, *flags, *nproc, variables=variables)
            except Unusable as error:
                counts["undecided"] += 3
                print(f"{name}: {error}", file=sys.stderr)
                continue
            for guarantee, verdict in zip(GUARANTEES, verdicts(job), strict=True):
                refusals = job["guarantees"][guarantee.label]["flags"]["refusals"]
                if any("Layout invariance covers" in text for text in refusals):
                    verdict = "refused for its model"  # `run` builds it first, as in the test above
                counts[verdict] += 1
                if verdict in ("accepted", "refused") and guarantee != Guarantee.MODE:
                    words = [script, *flags, guarantee.flag]
                    status, printed = forked(
                        tmp_path, _with_variables, variables, _run_until_the_ranks_meet, job["ranks"], words
                    )
                    if (status == STARTED) != (verdict == "accepted"):
                        disagreements.append(
                            f"{name} {guarantee.flag}: {verdict} {refusals}, and {printed[-400:]}"
                        )
            print(name, verdicts(job), *disagreements[known:], file=sys.stderr)
    print(counts, file=sys.stderr)
    assert not disagreements, "\n".join(disagreements)
    assert counts["refused"] and counts["accepted"] > 2 * counts["undecided"], counts
