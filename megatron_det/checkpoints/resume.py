"""A resume is exact, or says why not: a launch against the metadata of the checkpoint that it loaded."""

import textwrap
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from megatron_det.checkpoints import data_identity, metadata_file
from megatron_det.errors import DeterminismWarning, InputError
from megatron_det.guarantee import Guarantee
from megatron_det.records import fingerprint
from megatron_det.records.aux_state import AuxDigest
from megatron_det.records.exchange import Exchange
from megatron_det.records.metrics import AUX_STATE, STATE
from megatron_det.records.state import StateDigest
from megatron_det.rules import fields, resumes

_DATA = (data_identity.CONTENT, data_identity.ORDER)
_LENGTHS = ("lr_decay_steps", "lr_warmup_steps", "wd_incr_steps")
# An argument that decides bits only through values derived from it. A longer run often changes none of them.
_THROUGH: dict[str, Sequence[str]] = {
    **dict.fromkeys(("train_iters", "train_samples"), (*_LENGTHS, data_identity.ORDER)),
    **dict.fromkeys((*resumes.SCHEDULE_LENGTHS, *_LENGTHS), _LENGTHS),
    **dict.fromkeys(data_identity.ARGUMENTS, _DATA),
}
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


def check(
    directory: Path,
    then: Mapping[str, Any],
    args: Any,
    *,
    derived: Mapping[str, Any],
    loaded: Mapping[str, str],
    script_settings: Mapping[str, Any] | None = None,
    reasons: Sequence[str] = (),
) -> None:
    """Warn of all that will change the bits, or refuse a state that is not the saved one. Every rank calls it.

    `then` is the metadata. `args` have the values in use, and `derived` is needed on rank 0 only. `loaded` has the
    digests of what was loaded, if all was. Older metadata lacks entries, and only those that it has are compared.
    """
    exchange, refusal = Exchange(), None
    if exchange.rank == 0:
        now = metadata_file.settings(args)
        changed = _changed(then["settings"], now)
        platform = fingerprint.changes(then["platform"], fingerprint.take())
        reasons = [*reasons, *_phrases(then, now, derived, changed & _deciding(args)), *platform]
        other = _changed(then, loaded)
        if STATE in other and not changed & fields.SHARDING:
            problem = f"{directory} was saved with the digest {then[STATE]}, and loaded with {loaded[STATE]}"
            if platform or not resumes.must_load_exactly(args, changed):
                reasons.append(problem)
            else:
                refusal = (
                    f"{problem}. Its files are damaged, or are not all from one save. Resume from an earlier "
                    f'checkpoint, or accept it by removing "state" from its {metadata_file.FILE}.'
                )
        elif AUX_STATE in other and not reasons and not resumes.LATE_EXTRA_STATE.find([args]):
            # Only by itself, since it can follow the layout and other settings.
            reasons.append(
                "a buffer, an _extra_state, a step counter or the loss scale was not restored as saved"
            )
    if refusal := exchange(refusal)[0]:
        raise InputError(refusal)
    if exchange.rank == 0:
        warn("The bits will change from those of the run that saved this checkpoint", reasons)
        old, new = then["script_settings"], script_settings or {}
        own = [_was(name, old, new) for name in sorted(_changed(old, new))]
        warn("The script's own arguments differ from the checkpoint's, which may change the bits", own)


def warn(heading: str, phrases: Sequence[str]) -> None:
    if phrases:
        warnings.warn(f"{heading}: {'; '.join(phrases)}.", DeterminismWarning, stacklevel=2)


def _deciding(args: Any) -> frozenset[str]:
    megatrons = fields.deciding_bits(Guarantee.of(args), distributed_optimizer=args.use_distributed_optimizer)
    return megatrons | {"guarantee", *metadata_file.OURS}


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
