"""An adapter for the trainer in own_loop.py, which then has the guarantees, the record and exact resumes.

megatron-det verify --layouts dp1,dp3,pp2 examples/own_loop_adapter.py --layout-invariant
megatron-det verify --nproc 3 --resume-at 2 examples/own_loop_adapter.py --deterministic-collectives

Each hook is named as the function that it wraps, and tells the run which moment has come. `call()` makes the
original call, with the arguments in `given`. No hook keeps state, or asks which features are on.
"""

import functools

from megatron_det.adapters import attachment
from megatron_det.checkpoints.continuity import State
from megatron_det.runtime.configuration import Source


def validate_args(run, call, given):
    """The run reads and changes the settings under Megatron's names. If yours differ, translate them here."""
    settings = vars(given["args"])
    run.configure(Source(read=settings.copy, write=settings.update), call)


def build_model(run, call, given):
    with run.building():
        model, optimizer = call()
    run.built(State(model, optimizer))
    return model, optimizer


def load_checkpoint(run, call, given):
    return run.load(State(given["model"], given["optimizer"]), call)


def train(run, call, given):
    with run.closing():
        run.start(State(given["model"], given["optimizer"]))
        call()


def training_share(run, call, given):
    """In a replay, a rank takes the microbatches of the ranks that it stands for."""
    from megatron.core import parallel_state

    return run.microbatches(parallel_state.get_data_parallel_group())


def train_step(run, call, given):
    given["schedule"] = run.schedule(given["schedule"], given["step"] - 1)
    metrics = call()
    run.step(given["step"], metrics)
    return metrics


def evaluate(run, call, given):
    model, step = given["model"], given["step"]
    with run.evaluation(model, step, "validation", is_final=False), run.evaluating(model) as losses:
        losses.update(call())
    return losses


def save_checkpoint(run, call, given):
    run.save(State(given["model"], given["optimizer"]), given["step"], lambda seal: call())


HOOKS = (
    validate_args,
    build_model,
    load_checkpoint,
    train,
    training_share,
    train_step,
    evaluate,
    save_checkpoint,
)

if __name__ == "__main__":
    run, patches = attachment.current()  # before Megatron is imported; it takes our flags out of sys.argv

    import own_loop

    for hook in HOOKS:
        patches.wrap(own_loop, hook.__name__, functools.partial(hook, run))
    own_loop.main()
