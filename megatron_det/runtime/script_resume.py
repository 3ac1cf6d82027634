"""Exact resumes of a script built on `megatron.training`."""

import argparse
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megatron_det.checkpoints import (
    data_identity,
    hyperparameters,
    metadata_file,
    resume,
    save_folder,
    scales,
)
from megatron_det.compat import stack
from megatron_det.compat.megatron import adam_state, random_state, scripts
from megatron_det.compat.patches import Patches
from megatron_det.errors import InputError
from megatron_det.guarantee import Guarantee
from megatron_det.records.arguments import is_incidental, storable
from megatron_det.records.exchange import Exchange
from megatron_det.rules import fields, resumes
from megatron_det.runtime import interruption

_Call = Callable[[], Any]
_STREAMS, _SCALES = "megatron_det_rng", "megatron_det_scales"


class ScriptResume:
    """Each public method but `begin` is a hook around the function of that name in `megatron.training`."""

    def __init__(self, patches: Patches) -> None:
        self._args: Any = None
        self._own_names: list[str] = []
        self._dataset: Any = None
        self._step = 0
        self._loaded: dict[str, str] = {}
        self._taken: dict[str, Any] = {}  # the values that Megatron took from the checkpoint
        self._at_start: tuple[argparse.Namespace, dict[str, Any]] | None = None
        for name in (
            "validate_args",
            "build_train_valid_test_datasets",
            "load_checkpoint",
            "save_checkpoint",
        ):
            scripts.hook(patches, name, getattr(self, name))

    def validate_args(self, call: _Call, given: dict[str, Any]) -> Any:
        self._args = given["args"]
        self._own_names = [name for name in vars(self._args).keys() - fields.KNOWN if not is_incidental(name)]
        result = call()
        interruption.apply(self._args)
        return result

    def build_train_valid_test_datasets(self, call: _Call, given: dict[str, Any]) -> Any:
        datasets = call()
        if self._dataset is None:  # a later virtual stage may have none
            self._dataset = datasets[0]
        return datasets

    def load_checkpoint(self, call: _Call, given: dict[str, Any]) -> Any:
        if self._args is None or given["optimizer"] is None:  # a teacher's weights come with no optimizer
            return call()
        asked = hyperparameters.in_use(given["opt_param_scheduler"])
        result = call()
        found = hyperparameters.in_use(given["opt_param_scheduler"])
        self._taken = {name: value for name, value in found.items() if value != asked.get(name, value)}
        self._step = 0 if self._args.finetune else result[0]
        adam_state.forget_if_unused(given["optimizer"])
        if self._step and Guarantee.of(self._args) and not self._args.no_load_optim:
            self._restore_scales(given["ddp_model"], given["optimizer"])
            self._loaded = resume.digests(given["ddp_model"], given["optimizer"])
        return result

    def begin(self, schedule: Any) -> argparse.Namespace:
        """Before the first step, on every rank. Returns the arguments with the values that are in use."""
        args, entries = self._at_start = self._describe(schedule)
        if Guarantee.of(args) and dist.get_rank() == 0:
            entries["derived"] |= data_identity.of_dataset(self._dataset, vars(args))
        if not self._step:
            return args
        if (source := self._source()) is not None:
            folder, then = source
            self._restore_streams(folder, then, args)
            reasons = list(self._left_behind(then, args))
            resume.check(folder, then, args, loaded=self._loaded, reasons=reasons, **entries)
        elif Guarantee.of(args) and dist.get_rank() == 0:
            absent = f"the checkpoint of step {self._step} has no {metadata_file.FILE}"
            resume.warn("Nothing shows that this resume is exact", [absent])
        if dist.get_rank() == 0:
            resume.warn("Megatron takes these from the checkpoint, whatever the flags say", self._ignored())
        return args

    def save_checkpoint(self, call: _Call, given: dict[str, Any]) -> Any:
        result = call()
        adam_state.forget_if_unused(given["optimizer"])
        if not Guarantee.of(self._args):
            return result
        args, entries = self._at_start or self._describe(given["opt_param_scheduler"])
        entries = {**entries, "step": given["iteration"]}
        entries |= {"no_save_optim": bool(args.no_save_optim), "no_save_rng": bool(args.no_save_rng)}
        if given["optimizer"] is not None and not args.no_save_optim:
            entries |= resume.digests(given["model"], given["optimizer"])
        # The ranks of a layout-invariant run keep nothing in their streams from step to step.
        entries["random_streams"] = Guarantee.of(args) < Guarantee.LAYOUT and not args.no_save_rng
        own_scales = scales.find(given["model"], given["optimizer"])
        entries["scales"] = any(Exchange()(bool(own_scales)))
        mine = save_folder.of_a_script(args, given.get("save") or self._args.save, given["iteration"])
        folders = [Path(folder) for folder in Exchange()(list(map(str, mine)) * (dist.get_rank() == 0))[0]]
        for folder in folders:
            if entries["random_streams"]:
                # Megatron keeps one data-parallel rank's streams for all: torch_dist before 0.21, and the other
                # formats in every version. Ranks differ at least in the expert-parallel stream.
                _save_own(folder / _STREAMS, random_state.as_data())
            if entries["scales"]:
                _save_own(folder / _SCALES, own_scales)
            if dist.get_rank() == 0:
                metadata_file.write(folder, args, **entries)
        return result

    def _source(self) -> tuple[Path, dict[str, Any]] | None:
        """The checkpoint that was loaded, and our metadata, if it has any."""
        args = self._args
        moved = getattr(args, "override_ckpt_iteration", None) is not None
        step = getattr(args, "ckpt_step", None) if moved else self._step
        folders = save_folder.of_a_script(args, args.load, step)
        then = metadata_file.read(folders[0]) if folders else None
        return None if then is None else (folders[0], then)

    def _describe(self, schedule: Any) -> tuple[argparse.Namespace, dict[str, Any]]:
        values = dict(vars(self._args))
        for name, value in self._taken.items():
            stem = name.removesuffix("_steps")
            if name in values:
                values[name] = value
            if f"{stem}_samples" in values and values["train_samples"]:
                values[f"{stem}_samples"] = value
            elif f"{stem}_iters" in values:
                values[f"{stem}_iters"] = int(value // values["global_batch_size"])
        derived = hyperparameters.lengths(schedule)
        own = storable({name: values.get(name) for name in sorted(self._own_names)}) or {}
        if Guarantee.of(self._args) and dist.get_rank() == 0:
            derived |= _contents(values, fields.ARITHMETIC - {*data_identity.ARGUMENTS})
            own |= _contents(values, self._own_names)
        return argparse.Namespace(**values), {"derived": derived, "script_settings": own}

    def _ignored(self) -> list[str]:
        asked_for = hyperparameters.OF_THE_SCHEDULE if self._args.use_checkpoint_opt_param_scheduler else ()
        return [
            f"{name} is {value} and not {getattr(self._args, name)}"
            for name, value in self._taken.items()
            if name not in asked_for and hasattr(self._args, name)
        ]

    def _left_behind(self, then: dict[str, Any], args: Any) -> Iterator[str]:
        if then.get("step", self._step) != self._step:
            yield f"it was saved after step {then['step']}, and this run goes on after step {self._step}"
        for part, what in (("optim", "the optimizer's state"), ("rng", "the random streams")):
            if part == "rng" and Guarantee.of(args) == Guarantee.LAYOUT:
                continue
            if then.get(f"no_save_{part}"):
                yield f"--no-save-{part} left out {what}"
            elif getattr(args, f"no_load_{part}"):
                yield f"--no-load-{part} leaves out {what}"

    def _restore_streams(self, folder: Path, then: dict[str, Any], args: Any) -> None:
        """Now and not at the load, since what the script drew in between, it drew before step 1 the first time."""
        same_device = ("gpu" in then["platform"]) == stack.gpu_in_use()
        if then.get("random_streams") and _in_place(then, args) and same_device and not args.no_load_rng:
            random_state.from_data(_load_own(folder / _STREAMS, "--no-load-rng"))

    def _restore_scales(self, model: Any, optimizer: Any) -> None:
        if (source := self._source()) and source[1].get("scales") and _in_place(source[1], self._args):
            scales.restore(model, optimizer, _load_own(source[0] / _SCALES, "--no-load-optim"))


def _in_place(then: dict[str, Any], args: Any) -> bool:
    now = metadata_file.settings(args)
    return all(then["settings"].get(name) == now.get(name) for name in resumes.RANK_PLACEMENT)


def _contents(values: Mapping[str, Any], names: Iterable[str]) -> dict[str, str]:
    """A digest for each of these arguments that names files."""
    return {
        resume.content_key(name): data_identity.digest(data_identity.of_paths(value))
        for name in sorted(names)
        if (value := values.get(name)) and resumes.NAMES_A_FILE.fullmatch(name)
    }


def _save_own(folder: Path, data: object) -> None:
    """Every rank writes a file of its own."""
    path, problem = folder / f"rank-{dist.get_rank()}.pt", None
    try:
        folder.mkdir(exist_ok=True)
        with open(path, "wb") as file:
            torch.save(data, file)
    except (OSError, RuntimeError) as error:
        problem = f"cannot write {path}: {error}. Check the folder's permissions and free space."
    _raise_on_every_rank(problem)


def _load_own(folder: Path, way_out: str) -> Any:
    path, data, problem = folder / f"rank-{dist.get_rank()}.pt", None, None
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not look at the checksums
            if archive.testzip():
                raise ValueError
        data = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:
        problem = f"{path} is missing or corrupt. Resume from an earlier checkpoint, or pass {way_out}."
    _raise_on_every_rank(problem)
    return data


def _raise_on_every_rank(mine: str | None) -> None:
    if problem := next(filter(None, Exchange()(mine)), None):
        raise InputError(problem)
