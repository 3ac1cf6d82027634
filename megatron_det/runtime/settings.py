"""What a run is asked to do besides training, as one object. Nothing here imports torch."""

import dataclasses
from typing import Any, Self

from megatron_det.errors import InputError
from megatron_det.guarantee import Guarantee


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSettings:
    """The fields are named as the flags in `flags.add_record_args`."""

    guarantee: Guarantee = Guarantee.NONE
    portable_cpu: bool = False
    audit_kernels: bool = False
    run_dir: str | None = None
    job_dir: str | None = None
    offload_to_host: bool = False
    digest_interval: int = 1
    trace: bool = False
    trace_steps: tuple[int, int | None] | None = None
    trace_ranks: list[int] | None = None
    trace_operators: str | None = None
    capture: str | None = None
    check_replicas: int = 0
    spot_check: int = 0

    def __post_init__(self) -> None:
        if not self.run_dir and (
            self.trace or self.trace_steps or self.trace_ranks or self.trace_operators or self.capture
        ):
            raise InputError("A trace is kept with the run record. Pass --run-dir DIR.")
        if self.spot_check and self.traces:
            raise InputError("A trace would take a spot check's microbatch for the job's. Drop --spot-check.")

    @classmethod
    def of(cls, args: object, **changes: Any) -> Self:
        given = {
            field.name: getattr(args, field.name, field.default) for field in dataclasses.fields(cls)[1:]
        }
        return cls(**{"guarantee": Guarantee.of(args), **given, **changes})

    @property
    def fixed_order(self) -> bool:
        return self.guarantee >= Guarantee.COLLECTIVES

    @property
    def traces(self) -> bool:
        others = ("digest_interval", "check_replicas")
        return any(value for name, value in self.recorder_options.items() if name not in others)

    @property
    def wants_steps(self) -> bool:
        return bool(self.run_dir or self.check_replicas or self.audit_kernels or self.spot_check)

    @property
    def recorder_options(self) -> dict[str, Any]:
        first, last = self.trace_steps or (0, None)
        return {
            "digest_interval": self.digest_interval,
            "trace": self.trace,
            "trace_steps": self.trace_steps and range(first, 2**62 if last is None else last + 1),
            "trace_ranks": self.trace_ranks,
            "trace_operators": self.trace_operators,
            "capture": self.capture,
            "check_replicas": self.check_replicas,
        }
