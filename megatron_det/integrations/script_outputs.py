"""Keeping a script on `megatron.training` from writing over what a user has."""

from collections.abc import Callable
from typing import Any

from megatron_det.compat.megatron import scripts
from megatron_det.compat.patches import Patches
from megatron_det.integrations import outputs

_Call = Callable[[], Any]


class ScriptOutputs:
    """Each public method but `install` is a hook around the function of that name in `megatron.training`."""

    def __init__(self) -> None:
        self._args: Any = None

    def install(self, patches: Patches) -> None:
        for name in ("validate_args", "setup_model_and_optimizer"):
            scripts.hook(patches, name, getattr(self, name))

    def validate_args(self, call: _Call, given: dict[str, Any]) -> Any:
        result = call()  # it fills in the script's defaults
        self._args = given["args"]
        outputs.redirect(self._args)
        return result

    def setup_model_and_optimizer(self, call: _Call, given: dict[str, Any]) -> Any:
        if self._args is not None:
            outputs.redirect(self._args)  # a script may have set a path since
        return call()
