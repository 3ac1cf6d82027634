"""One table: each test is a row, and runs for every trainer but those of which it says why it cannot apply."""

import dataclasses
import functools
import json
import re
from pathlib import Path

import pytest

from megatron_det.checkpoints import save_folder
from megatron_det.records.run import load_run

from ..integrations.test_examples import EXAMPLES
from ..trainer.runs import steps
from .server import BRIDGE, serving

HERE = Path(__file__).parent
MODE, COLLECTIVES, LAYOUT = "--deterministic-mode", "--deterministic-collectives", "--layout-invariant"
GPT = "--num-layers 2 --hidden-size 32 --seq-length 16 --micro-batch-size 2 --global-batch-size 6 --train-iters 4"


@dataclasses.dataclass(frozen=True)
class Column:
    """Each job has dropout, and a global batch that 1 or 3 ranks can share."""

    script: Path | None
    flags: str = ""
    needs: str = ""
    """Without that, of the CI environments only `trainers` runs it."""
    imports: tuple[str, ...] = ()
    steps: int = 4
    small_buckets: str = "--overlap-grad-reduce --ddp-bucket-size 2000"
    refused: tuple[str, str] = ("--cross-entropy-loss-fusion", "cross-entropy fusion")
    """A setting that no guarantee allows, and a part of the message."""
    wrapped: str = ""
    """One function that its adapter must wrap."""
    package: str = ""
    """The trainer's own. In megatron.core, each feature keeps its own hooks."""

    @property
    def mark(self):
        return pytest.mark.needs(self.needs) if self.needs else pytest.mark.only_in("trainers")


_BRIDGE = Column(
    HERE / "bridge_script.py",
    needs="megatron.bridge",
    imports=BRIDGE,
    refused=("--hybrid-context-parallel", "dynamic context parallelism"),
    wrapped="megatron.bridge.training.train.train_step",
    package="megatron.bridge",
)
COLUMNS = {
    "megatron": Column(
        EXAMPLES / "pretrain_script.py",
        f"{GPT} --eval-iters 1 --eval-interval 2",
        needs="megatron.training.losses",  # which the example imports, and 0.19 lacks
        wrapped="megatron.training.training.train_step",
        package="megatron.training",
    ),
    "bridge": _BRIDGE,
    "callback": dataclasses.replace(_BRIDGE, flags="--callback"),  # under torchrun, and not under `run`
    "pytorch": Column(
        EXAMPLES / "unmodified.py",
        steps=5,
        small_buckets="--bucket-mb 0.01",
        refused=(LAYOUT, "must split the batch"),
        wrapped="torch.distributed.distributed_c10d.init_process_group",
        package="torch",
    ),
    "builtin": Column(None, f"{GPT} --hidden-dropout 0.1"),
    "own_loop": Column(
        EXAMPLES / "own_loop_adapter.py",
        refused=(f"{LAYOUT} --gradient-grid 1000", "--gradient-grid is 1000"),
        wrapped="own_loop.train_step",
        package="own_loop",
    ),
}


class Trainer:
    """A column's launches. Those with the same arguments are made once, whichever rows ask for them."""

    def __init__(self, column, folder, call):
        self.column, self.folder, self.call = column, folder, call
        self.once, self._launches = functools.cache(call), {}

    def job(self, flags):
        """As `verify` and `check` take it."""
        return [*filter(None, [self.column.script]), *f"{self.column.flags} {flags}".split()]

    def launch(self, ranks, flags, fault="racing kernel", again=False):
        """How it ended, and its run folder."""
        if (key := (ranks, flags, fault, again)) not in self._launches:
            run_dir = self.folder / f"run-{len(self._launches)}"
            job = self.job(f"{flags} --run-dir {run_dir}")
            start = ["run" if self.column.script else "pretrain", "--nproc"]
            start = ["torchrun"] if "--callback" in job else start
            self._launches[key] = self.call(*start, ranks, *job, FAULT=fault), run_dir
        return self._launches[key]

    def trained(self, *args, **kwargs):
        ended, run_dir = self.launch(*args, **kwargs)
        assert ended.status == 0, str(ended)
        return run_dir

    def bits(self, *args, **kwargs):
        return bits(self.trained(*args, **kwargs))

    def report(self, command, *words, **env):
        ended = self.call(command, "--json", *words, **env)
        assert ended.out.startswith("{"), str(ended)
        return ended.status, json.loads(ended.out)


def bits(run_dir):
    lines = steps(run_dir)
    assert lines and all("state" in line for line in lines)
    return lines


@pytest.fixture(scope="module")
def server():
    with serving() as call:
        yield call


@pytest.fixture(scope="module")
def trainer(request, server, tmp_path_factory):
    column, folder = COLUMNS[request.param], tmp_path_factory.mktemp(request.param)
    return Trainer(column, folder, functools.partial(server, folder, column.imports))


def pytest_generate_tests(metafunc):
    excused = getattr(metafunc.function, "excused", {})
    cells = [pytest.param(name, marks=column.mark) for name, column in COLUMNS.items() if name not in excused]
    metafunc.parametrize("trainer", cells, indirect=True, scope="module")


def cannot_apply(**reasons):
    assert reasons.keys() <= COLUMNS.keys()

    def excuse(test):
        test.excused = reasons
        return test

    return excuse


OWN_BATCHES = (
    "it splits its own batches and seeds its own layers, so --layout-invariant is its refused setting"
)
OWN_SAVES = "it saves with torch.save, where and when it likes: nothing tells us that a file is a checkpoint"
CHECKED = f"{COLLECTIVES} --check-replicas 1"


def test_deterministic_mode_gives_the_same_bits_again(trainer):
    first, second = (trainer.bits(1, MODE, again=again) for again in (False, True))
    assert first == second
    first, second = (trainer.bits(1, "--trace", again=again) for again in (False, True))
    assert first[0]["state"] != second[0]["state"]


def test_deterministic_collectives_give_the_same_bits_in_other_buckets(trainer):
    buckets = trainer.column.small_buckets
    assert trainer.bits(3, CHECKED) == trainer.bits(3, f"{COLLECTIVES} {buckets}")
    assert trainer.bits(3, MODE)[-1]["state"] != trainer.bits(3, f"{MODE} {buckets}")[-1]["state"]


@cannot_apply(pytorch=OWN_BATCHES)
def test_layout_invariance_gives_the_same_bits_on_fewer_ranks(trainer):
    assert trainer.bits(3, LAYOUT) == trainer.bits(1, LAYOUT)
    assert trainer.bits(3, MODE)[-1]["state"] != trainer.bits(1, MODE)[-1]["state"]


@cannot_apply(pytorch=OWN_BATCHES)
def test_one_process_replays_a_reference_layout(trainer):
    job = trainer.trained(3, "--reference-layout current")
    assert load_run(job).header["arguments"]["reference_layout"].startswith("dp=3")
    assert bits(job) == trainer.bits(1, "--reference-layout dp=3")
    assert bits(job)[-1]["state"] != trainer.bits(1, "--reference-layout dp=1")[-1]["state"]


def test_a_setting_that_breaks_the_guarantee_is_refused(trainer):
    flag, message = trainer.column.refused
    ended, run_dir = trainer.launch(1, f"{MODE} {flag}")
    assert ended.status == 2 and message in ended.err, str(ended)
    assert not (run_dir / "steps.jsonl").exists()


def test_the_record_has_every_step_and_names_the_guarantee(trainer):
    run = load_run(trainer.trained(3, CHECKED))
    assert run.finished and run.header["guarantee"] == "deterministic-collectives"
    assert list(run.steps) == list(range(1, trainer.column.steps + 1))
    assert len({line["state"] for line in run.steps.values()}) == len(run.steps)
    assert all(line.get("lm loss", line.get("loss")) > 0 for line in run.steps.values())


@cannot_apply(pytorch="its settings are in variables of its own; a Recorder takes them as `arguments`")
def test_the_record_has_the_trainers_arguments(trainer):
    arguments = load_run(trainer.trained(3, CHECKED)).header["arguments"]
    expected = {"hidden_size": 32, "global_batch_size": 6, "hidden_dropout": 0.1, "world_size": 3}
    assert {name: arguments[name] for name in expected} == expected


@cannot_apply(pytorch="nothing marks a forward pass as an evaluation", builtin="it has no validation set")
def test_the_record_has_the_evaluations(trainer):
    assert [line["step"] for line in trainer.bits(3, CHECKED) if "validation lm loss" in line] == [2, 4]


def test_traces_name_the_module_where_two_runs_part(trainer):
    runs = (trainer.trained(1, "--trace", again=again) for again in (False, True))
    status, report = trainer.report("diff", *runs)
    assert (status, report["origin"]["step"]) == (1, 1)
    assert re.fullmatch(r"(.*layers\.0\.mlp|(module\.)?0)", report["origin"]["module"])


def test_a_replica_that_drifts_ends_the_run(trainer):
    trainer.trained(3, CHECKED)
    ended, run_dir = trainer.launch(3, CHECKED, "drift")
    assert ended.status == 1 and re.search(r"(?is)replica.*rank 1", ended.err), str(ended)
    assert not load_run(run_dir).finished


def resumed(trainer, ranks):
    """The second half of a job that 3 ranks began."""
    trainer.trained(3, f"{COLLECTIVES} --save half --save-interval 2 --exit-interval 2")
    ended, run_dir = trainer.launch(ranks, f"{COLLECTIVES} --load half")
    assert ended.status == 0, str(ended)
    return bits(run_dir), ended.out + ended.err


@cannot_apply(pytorch=OWN_SAVES)
def test_a_resume_on_the_same_layout_is_exact(trainer):
    lines, said = resumed(trainer, 3)
    assert lines == trainer.bits(3, CHECKED)[2:]
    assert not re.search("bits will change|change the bits|Nothing shows", said), said


@cannot_apply(pytorch=OWN_SAVES)
def test_a_resume_on_another_number_of_ranks_says_that_the_bits_will_change(trainer):
    lines, said = resumed(trainer, 1)
    assert lines[-1]["state"] != trainer.bits(3, CHECKED)[-1]["state"]
    assert re.search("bits will change.* was 3 and is 1", said), said


@cannot_apply(pytorch=OWN_SAVES)
def test_a_folder_in_which_another_job_saves_is_refused(trainer):
    with save_folder.held(str(trainer.folder / "locked")):
        ended, run_dir = trainer.launch(3, f"{MODE} --save locked --save-interval 2")
    assert ended.status == 2 and "another job is saving there" in ended.err, str(ended)
    assert not (run_dir / "steps.jsonl").exists()


NO_HANDLER = "the handler is a part of Megatron's and Bridge's loops"


@cannot_apply(pytorch=NO_HANDLER, builtin=NO_HANDLER, own_loop=NO_HANDLER)
def test_the_exit_signal_handler_saves_and_ends_every_rank_on_our_backend(trainer):
    flags = f"{COLLECTIVES} --exit-signal-handler --save signalled --save-interval 9"
    assert trainer.bits(3, flags, "sigterm") == trainer.bits(3, CHECKED)[:1]
    assert (trainer.folder / "signalled/iter_0000001/megatron_det.json").exists()


@cannot_apply(pytorch=OWN_BATCHES)
def test_verify_takes_layouts(trainer):
    status, report = trainer.report("verify", "--layouts", "dp1,pp2", "--run-dir", "on", *trainer.job(LAYOUT))
    assert (status, report["identical"]) == (0, True)
    assert load_run(trainer.folder / "on/pp2").header["arguments"]["pipeline_model_parallel_size"] == 2
    assert bits(trainer.folder / "on/pp2")[-1]["state"] == trainer.bits(1, LAYOUT)[-1]["state"]


def test_spot_checks_change_no_bit_and_name_a_bad_rank(trainer):
    assert trainer.bits(3, f"{MODE} --spot-check 2") == trainer.bits(3, MODE)
    ended, run_dir = trainer.launch(3, f"{MODE} --spot-check 2", fault="bad device")
    assert ended.status == 1 and "step 2 failed: rank 1 computes wrongly" in ended.err, str(ended)
    assert "ranks 0-2: outvoted by replicas" in ended.err
    assert json.loads((run_dir / "spot-check.json").read_text())["module"] in ("decoder.layers.0.mlp", "0")


@cannot_apply(callback="compare launches it under `run`, as the column before")
def test_compare_names_the_module_and_the_factor(trainer):
    """The fault is there only outside deterministic mode."""
    words = "--compare-steps", 1, "--with", MODE, *trainer.job("")
    status, report = trainer.report("compare", *words, FAULT="wrong scale")
    assert (status, report["origin"]["phase"], round(report["scale"], 2)) == (1, "forward", 0.8)
    assert report["origin"]["module"] in ("decoder.layers.0.mlp", "0")


@cannot_apply(pytorch=OWN_SAVES)
def test_verify_resumes_at_a_step(trainer):
    job = trainer.job(MODE)
    job = ["--", "torchrun", 1, *job] if "--callback" in job else job
    status, report = trainer.report("verify", "--resume-at", 2, "--run-dir", "at", *job)
    assert (status, report["verdict"], report["steps"]["count"]) == (0, "identical", 4)
    assert [each["resumed_from"] for each in load_run(trainer.folder / "at/resumed").launches] == [0, 2]


@cannot_apply(
    pytorch="it has no settings to read before it trains",
    own_loop="check takes a script's settings from Megatron's or Bridge's validation, and it has its own",
)
def test_check_accepts_what_ran_and_refuses_what_was_refused(trainer):
    status, report = trainer.report("check", "--nproc", 3, *trainer.job(LAYOUT))
    assert status == 0 and all(each["accepted"] for each in report["jobs"][0]["guarantees"].values())
    flag, message = trainer.column.refused
    status, report = trainer.report("check", *trainer.job(f"{MODE} {flag}"))
    assert status == 2 and message in json.dumps(report["jobs"][0]["guarantees"]["deterministic-mode"])


@cannot_apply(builtin="it calls the runtime, which has nothing of it to wrap")
def test_each_function_of_the_trainer_is_wrapped_at_most_once(trainer):
    trainer.trained(
        1, f"{COLLECTIVES if trainer.column.refused[0] == LAYOUT else LAYOUT} --trace", "count wrappers"
    )
    counts = json.loads((trainer.folder / "wrappers.json").read_text())
    assert counts[trainer.column.wrapped] == 1
    # Our backends wrap new_group when they are registered, with or without an adapter.
    counts["torch.distributed.distributed_c10d.new_group"] -= 1
    assert [name for name in counts if name.startswith(trainer.column.package) and counts[name] > 1] == []


def twice(trainer):
    """A run with the strongest guarantee that the trainer can have, and then one with the weakest."""
    first = COLLECTIVES if trainer.column.refused[0] == LAYOUT else "--reference-layout dp=3"
    runs = [
        f"{trainer.column.flags} {flags}" for flags in (f"{first} --run-dir 1st", f"{MODE} --run-dir 2nd")
    ]
    ended = trainer.once("torchrun", 1, HERE / "twice.py", trainer.column.script or "pretrain", *runs)
    assert ended.status == 0, str(ended)
    return first, ended.out


def test_every_patch_is_undone(trainer):
    assert re.findall("^patched: (.*)", twice(trainer)[1], re.M) == ["[]", "[]"]


def test_two_runs_in_one_process_give_the_bits_of_two_processes(trainer):
    first, _ = twice(trainer)
    assert bits(trainer.folder / "1st") == trainer.bits(1, first)
    assert bits(trainer.folder / "2nd") == trainer.bits(1, MODE)
