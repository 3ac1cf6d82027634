"""A checkpoint that is saved before Adam's first update loads."""

import functools

from megatron_det.testing import run_on_ranks

from ..trainer.runs import SHARDED, arguments


def _save_and_load_before_a_step(folder):
    from megatron_det.checkpoints import resume
    from megatron_det.trainer import checkpoints
    from megatron_det.trainer.trainer import Trainer

    for index, flags in enumerate(("", "--bf16", f"--bf16 {SHARDED}")):
        saves = folder / str(index)
        given = f"--deterministic-mode --num-layers 1 --global-batch-size 2 --save {saves} {flags}"
        straight, saver, loader = (Trainer(arguments(given)) for _ in range(3))
        saver.run.save(saver.state, 0, functools.partial(checkpoints.save, saver))
        loader.run.load(loader.state, functools.partial(checkpoints.load, loader, next(saves.glob("iter_*"))))
        found = [resume.digests(straight.model, straight.optimizer)]
        for trainer in (straight, saver, loader):
            trainer.step()
            found.append(resume.digests(trainer.model, trainer.optimizer))
        assert found[0] != found[1] == found[2] == found[3], flags


def test_a_checkpoint_from_before_the_first_update_resumes_exactly(tmp_path):
    run_on_ranks(_save_and_load_before_a_step, 1, tmp_path)
