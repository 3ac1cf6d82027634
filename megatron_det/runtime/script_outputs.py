"""Keeping a script on `megatron.training` from writing over what a user has."""

import argparse
import contextlib
import os
import sys
import types
from collections.abc import Callable
from typing import Any

from megatron_det.checkpoints import failed_saves, save_folder
from megatron_det.checkpoints.every_rank import failure, on_rank_zero
from megatron_det.compat.megatron import run_config, scripts
from megatron_det.compat.patches import Patches
from megatron_det.errors import InputError
from megatron_det.runtime import outputs

_Call = Callable[[], Any]
_NON_PERSISTENT = "--non-persistent-global-ckpt-dir"


class ScriptOutputs:
    """Each public method but `install` is a hook around the function of that name in `megatron.training`."""

    def __init__(self) -> None:
        self._args: Any = None
        self._start = 0
        self._locks = contextlib.ExitStack()
        # Only rank 0 fills these, with real paths.
        self._held: set[str] = set()
        self._checked: set[str] = set()

    def install(self, patches: Patches) -> None:
        for name in ("validate_args", "setup_model_and_optimizer", "load_checkpoint", "save_checkpoint"):
            scripts.hook(patches, name, getattr(self, name))
        run_config.when_set(patches, self._redirect)
        patches.keep(types.SimpleNamespace(remove=self._locks.close))

    def validate_args(self, call: _Call, given: dict[str, Any]) -> Any:
        result = call()  # it fills in the script's defaults
        self._args = given["args"]
        self._redirect()
        return result

    def setup_model_and_optimizer(self, call: _Call, given: dict[str, Any]) -> Any:
        """Lock the folders before anything is loaded, and check them once the first step is known."""
        if self._args is None:
            return call()
        settings, roots = self._settings(), {}
        if settings.save and not getattr(settings, "skip_train", False):
            save_folder.refuse_outputs_in_checkpoints(settings)
            frequent = save_folder.non_persistent_root(settings, settings.save)
            both = {settings.save: "--save", frequent: _NON_PERSISTENT}
            roots = {root: flag for root, flag in both.items() if _is_local(root)}

        def for_each_root(work: Callable[[str, str], None]) -> None:
            for root, flag in roots.items():
                on_rank_zero(lambda: work(root, flag), f"{flag} {root}")  # noqa: B023

        for_each_root(self._hold)
        result = call()
        for_each_root(self._check)
        return result

    def load_checkpoint(self, call: _Call, given: dict[str, Any]) -> Any:
        try:
            with failed_saves.read_errors():
                result = call()
        except OSError as error:
            raise InputError(
                f"Megatron cannot load the checkpoint: {error}. Check that it is whole and is this model's, "
                "or resume from an earlier one with --ckpt-step and another --save folder."
            ) from None
        self._start = result[0]
        return result

    def save_checkpoint(self, call: _Call, given: dict[str, Any]) -> Any:
        import torch.distributed as dist

        if self._args is None or not dist.is_initialized():
            return call()
        if given.get("save"):
            asked = argparse.Namespace(ckpt_convert_save=given["save"])
            outputs.redirect(asked)
            given["save"] = asked.ckpt_convert_save
        settings, step = self._settings(), given["iteration"]
        root, flag = given.get("save") or settings.save, "--save"
        if given.get("non_persistent_ckpt"):
            root, flag = save_folder.non_persistent_root(settings, root), _NON_PERSISTENT
        if not _is_local(root):
            return call()
        what = f"cannot save step {step} to {root}"
        if not on_rank_zero(lambda: self._begin(root, flag, step), what):
            return None
        try:
            with failed_saves.as_os_errors():
                result = call()
        except OSError as error:
            raise InputError(failure(what, error)) from None
        if dist.get_rank() == 0:
            save_folder.end_save(root, step)
        return result

    def _redirect(self) -> None:
        for settings in (self._args, *run_config.sections()):
            outputs.redirect(settings)

    def _settings(self) -> argparse.Namespace:
        self._redirect()  # a script may have set a path since
        return argparse.Namespace(**vars(self._args) | run_config.checkpoint_settings())

    def _hold(self, root: str, flag: str) -> None:
        if os.path.realpath(root) not in self._held:
            self._locks.enter_context(save_folder.held(root, flag))
            self._held.add(os.path.realpath(root))

    def _check(self, root: str, flag: str) -> None:
        if os.path.realpath(root) not in self._checked:
            settings = self._settings()
            read = [settings.load, save_folder.non_persistent_root(settings, settings.load)]
            is_read = settings.load or getattr(settings, "pretrained_checkpoint", None)
            goes_on = is_read and any(save_folder.is_same(root, each) for each in read)
            save_folder.refuse_to_overwrite(root, self._start if goes_on else None, flag)
            self._checked.add(os.path.realpath(root))

    def _begin(self, root: str, flag: str, step: int) -> bool:
        """Whether to save. Megatron would write over the checkpoint that it has just loaded, in place."""
        self._hold(root, flag)
        self._check(root, flag)
        folder = save_folder.step_folder(root, step)
        if step <= self._start and folder in save_folder.whole_checkpoints(root):
            print(f"{folder} is kept as it is, and is not saved again.", file=sys.stderr, flush=True)
            return False
        save_folder.begin_save(root, step)
        return True


def _is_local(root: str | None) -> bool:
    """Megatron also saves to object storage, which has no locks."""
    return bool(root) and "://" not in str(root)
