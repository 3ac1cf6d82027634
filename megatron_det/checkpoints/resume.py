"""A resume is exact, or says why not: a launch against the metadata of the checkpoint that it loaded."""

import textwrap
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from megatron_det.checkpoints import data_identity, metadata_file, sharded
from megatron_det.checkpoints.every_rank import on_rank_zero
from megatron_det.errors import DeterminismError, DeterminismWarning, InputError
from megatron_det.guarantee import Guarantee
from megatron_det.records import fingerprint
from megatron_det.records.aux_state import AuxDigest
from megatron_det.records.exchange import Exchange
from megatron_det.records.metrics import AUX_STATE, STATE
from megatron_det.records.state import StateDigest
from megatron_det.rules import fields, resumes
from megatron_det.rules.job import Job

_DATA = (data_identity.CONTENT, data_identity.ORDER)
_LENGTHS = ("lr_decay_steps", "lr_warmup_steps", "wd_incr_steps")
# An argument that decides bits only through values derived from it. A longer run often changes none of them.
_THROUGH: dict[str, Sequence[str]] = {
    **dict.fromkeys(("train_iters", "train_samples"), (*_LENGTHS, data_identity.ORDER)),
    **dict.fromkeys((*resumes.SCHEDULE_LENGTHS, *_LENGTHS), _LENGTHS),
    **dict.fromkeys(data_identity.ARGUMENTS, _DATA),
}
_STAGES = (
    *(
        "pipeline_model_parallel_size",
        "virtual_pipeline_model_parallel_size",
        "pipeline_model_parallel_layout",
    ),
    *("tensor_model_parallel_size", "expert_model_parallel_size", "expert_tensor_parallel_size"),
    *("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers", "use_distributed_optimizer"),
)
_BUCKETS = ("overlap_grad_reduce", "ddp_bucket_size", "ddp_num_buckets")
_SAID = {
    data_identity.CONTENT: "the training data is not the same",
    data_identity.ORDER: "the samples come in another order (Megatron's shuffle follows the data, the seed, the "
    "sequence length and the number of epochs)",
}


def content_key(argument: str) -> str:
    """Where `derived` keeps the digest of the file that an argument names."""
    return f"{argument} content"


def digests(model: Any, optimizer: Any) -> dict[str, str]:
    """The run record's `state` and `aux-state`. Every rank calls it."""
    exchange = Exchange()
    state = StateDigest(model, optimizer, exchange)
    mine = AuxDigest(model, optimizer, state.shards).start()()
    return {STATE: state(), AUX_STATE: AuxDigest.combine(exchange(mine))}


def check_format(folder: Path, metadata: Mapping[str, Any], job: Job) -> None:
    """Under layout invariance, refuse a layout that the checkpoint's format cannot serve."""
    sharding, then, now = sharded.sharding_of(folder), metadata["settings"], metadata_file.settings(job)
    fixed: Sequence[str] = _STAGES if sharding == "torch" else ()
    if (
        then.get("use_distributed_optimizer")
        and not job.no_load_optim
        and sharding not in ("torch", "fully_reshardable")
    ):
        fixed, saved = _STAGES + _BUCKETS, sharded.saved_arguments(folder)
        # The settings have the reference layout's sizes, and not the launch's.
        then = then | {name: saved[name] for name in fixed if name.endswith("_size") and name in saved}
        now |= {name: job.settings.get(name) for name in fixed if name.endswith("_size")}
    if changed := [
        f"{name} was {then[name]}" for name in fixed if then.get(name, now.get(name)) != now.get(name)
    ]:
        raise DeterminismError(
            f"{folder} is in a format that ties it to its layout ({sharding}), where {', '.join(changed)}. Resume "
            "on that layout under --layout-invariant, and save once."
        )


def check(
    directory: Path,
    then: Mapping[str, Any],
    job: Job,
    *,
    derived: Mapping[str, Any],
    loaded: Mapping[str, str],
    script_settings: Mapping[str, Any] | None = None,
    reasons: Sequence[str] = (),
) -> bool:
    """Warn of all that will change the bits, or refuse a state that is not the saved one. Every rank calls it.

    `then` is the metadata. `job` has the values in use, and `derived` is needed on rank 0 only. `loaded` has the
    digests of what was loaded, if all was. Older metadata lacks entries, and only those that it has are compared.
    Returns whether it found nothing.
    """

    def compare() -> bool:
        now = metadata_file.settings(job)
        changed = _changed(*map(metadata_file.comparable, (then["settings"], now)))
        platform = fingerprint.changes(then["platform"], fingerprint.take())
        found = [*reasons, *_phrases(then, now, derived, changed & _deciding(job)), *platform]
        other = _changed(then, loaded)
        if STATE in other and not changed & fields.SHARDING:
            problem = f"{directory} was saved with the digest {then[STATE]}, and loaded with {loaded[STATE]}"
            is_invariant = job.guarantee == Guarantee.LAYOUT and "guarantee" not in changed
            excuses = changed - fields.LAYOUT if is_invariant else changed
            if not platform and resumes.must_load_exactly(job.config, excuses):
                raise InputError(
                    f"{problem}. Its files are damaged, or are not all from one save. Resume from an earlier "
                    f'checkpoint, or accept it by removing "state" from its {metadata_file.FILE}.'
                )
            found.append(problem)
        elif AUX_STATE in other and not found and not resumes.LATE_EXTRA_STATE.find([job.config]):
            # Only by itself, since it can follow the layout and other settings.
            found.append(
                "a buffer, an _extra_state, a step counter or the loss scale was not restored as saved"
            )
        warn("The bits will change from those of the run that saved this checkpoint", found)
        old, new = then["script_settings"], script_settings or {}
        own = [_was(name, old, new) for name in sorted(_changed(old, new))]
        warn("The script's own arguments differ from the checkpoint's, which may change the bits", own)
        return not (found or own)

    return on_rank_zero(compare, f"cannot read {directory}")


def warn(heading: str, phrases: Sequence[str]) -> None:
    if phrases:
        warnings.warn(f"{heading}: {'; '.join(phrases)}.", DeterminismWarning, stacklevel=2)


def _deciding(job: Job) -> frozenset[str]:
    megatrons = fields.deciding_bits(job.guarantee, distributed_optimizer=job.use_distributed_optimizer)
    return megatrons | {"guarantee", metadata_file.DOMAIN, *metadata_file.OURS}


def _changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> set[str]:
    return {name for name in old.keys() & new.keys() if old[name] != new[name]} - resumes.ONLY_AT_THE_START


def _phrases(
    then: Mapping[str, Any], now: Mapping[str, Any], derived: Mapping[str, Any], changed: Collection[str]
) -> Iterator[str]:
    known, moved = then["derived"].keys() & derived.keys(), _changed(then["derived"], derived)
    for name in sorted(changed):
        through = {*_THROUGH.get(name, [content_key(name)])}
        if name not in known and (through & moved or not through & known):
            yield _was(name, then["settings"], now)
    for name in sorted(moved):
        if name.endswith(content_key("")):
            yield f"the file that {name.removesuffix(content_key(''))} names is not the same"
        else:
            yield _SAID.get(name) or _was(name, then["derived"], derived)


def _was(name: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    before, after = (textwrap.wrap(fingerprint.show(each[name]), 200, max_lines=1) for each in (old, new))
    return f"{name} was {''.join(before)} and is {''.join(after)}"
