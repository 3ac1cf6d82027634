"""A damaged checkpoint folder gets a refusal or a warning, or else resumes exactly. It is never changed."""

import json
import random
import shutil

from megatron_det.testing import run_on_ranks

from .runs import contents, steps, train

FLAGS = "--num-layers 1 --hidden-size 16 --seq-length 8 --global-batch-size 2 --deterministic-mode --train-iters 3"
LAST, EARLIER, METADATA = "iter_0000002", "iter_0000001", "megatron_det.json"


def _swap(one, other):
    one.rename(aside := one.with_name("aside"))
    other.rename(one)
    aside.rename(other)


def _drop_a_file(chance, ck):
    chance.choice(sorted([*(ck / LAST).iterdir(), *ck.glob("latest*")])).unlink()


def _swap_files(chance, ck):
    one, other = chance.sample(sorted((ck / LAST).iterdir()), 2)
    _swap(one, chance.choice([other, ck / EARLIER / one.name]))


def _swap_folders(chance, ck):
    _swap(ck / LAST, ck / EARLIER)


def _editing(change):
    def damage(chance, ck):
        last, earlier = (json.loads((ck / step / METADATA).read_text()) for step in (LAST, EARLIER))
        change(chance, last, earlier)
        (ck / LAST / METADATA).write_text(json.dumps(last))

    damage.__name__ = change.__name__
    return damage


def _a_table(chance, metadata):
    inner = [table for table in metadata.values() if isinstance(table, dict) and len(table) > 1]
    return chance.choice([metadata, chance.choice(inner)])


@_editing
def _drop_a_field(chance, last, earlier):
    del (table := _a_table(chance, last))[chance.choice(sorted(table))]


@_editing
def _swap_fields(chance, last, earlier):
    one, other = chance.sample(sorted(table := _a_table(chance, last)), 2)
    table[one], table[other] = table[other], table[one]


@_editing
def _take_an_earlier_field(chance, last, earlier):
    name = chance.choice([name for name in sorted(last) if last[name] != earlier[name]])
    last[name] = earlier[name]


DAMAGES = [
    _swap_folders,
    *[_drop_a_file, _swap_files, _drop_a_field, _swap_fields, _take_an_earlier_field] * 10,
]


def _resume_after_each_damage(folder):
    train(f"{FLAGS} --save {folder}/saves --save-interval 1 --exit-interval 2")
    assert train(f"{FLAGS} --load {folder}/saves --run-dir {folder}/whole") == []
    faults, refusals = [], 0
    for seed, damage in enumerate(DAMAGES):
        damage(random.Random(seed), ck := shutil.copytree(folder / "saves", folder / str(seed)))
        before = contents(ck)
        try:
            said = train(f"{FLAGS} --load {ck} --run-dir {ck}-run")
        except BaseException as error:  # torch's CheckpointException is no Exception
            faults.append((seed, damage.__name__, repr(error)[:200]))
            continue
        refusals += isinstance(said, str)
        if contents(ck) != before or (not said and steps(f"{ck}-run") != steps(folder / "whole")):
            faults.append((seed, damage.__name__, "a changed input, or a silent change of the run"))
    return faults, refusals


def test_damage_never_gives_a_silent_change_or_a_traceback(tmp_path):
    faults, refusals = run_on_ranks(_resume_after_each_damage, 1, tmp_path)[0]
    assert faults == []
    assert len(DAMAGES) // 2 < refusals < len(DAMAGES)
