"""Saving and resuming the built-in trainer, with Megatron's distributed checkpoints."""

import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from megatron_det.checkpoints import metadata_file, save_folder, sharded
from megatron_det.checkpoints.every_rank import on_every_rank, on_rank_zero
from megatron_det.errors import InputError
from megatron_det.files import write_atomically
from megatron_det.trainer.trainer import Trainer

_SHAPE = (
    *("num_layers", "hidden_size", "ffn_hidden_size", "kv_channels"),
    *("num_attention_heads", "num_query_groups"),
    *("max_position_embeddings", "position_embedding_type", "normalization", "swiglu", "add_bias_linear"),
    *("untie_embeddings_and_output_weights", "num_experts", "moe_ffn_hidden_size"),
)

# The entries of the metadata that a resume relies on, and their types.
_RELIED_ON = {"step": int, "consumed_samples": int, "model": dict, "files": dict}


def _checksum_of(metadata: dict[str, Any]) -> str:
    text = json.dumps({name: metadata[name] for name in _RELIED_ON}, sort_keys=True)
    return f"{zlib.crc32(text.encode()):08x}"


def _shape(trainer: Trainer) -> dict[str, Any]:
    return {
        "vocab_size": trainer.samples.vocab_size,
        **{name: getattr(trainer.args, name) for name in _SHAPE},
    }


def _state(trainer: Trainer, *, is_loading: bool) -> dict[str, Any]:
    metadata = {**sharded.RESHARDABLE, "dp_cp_group": trainer.groups.dp_cp}
    models = [chunk.module.sharded_state_dict(metadata=metadata) for chunk in trainer.model]
    state = {f"model{index}": model for index, model in enumerate(models)}
    return {**state, "optimizer": trainer.optimizer.sharded_state_dict(state, is_loading, metadata=metadata)}


def _checksums(directory: Path, names: Iterable[str]) -> dict[str, str]:
    """The files are shared out between the ranks."""
    mine = [directory / name for name in sorted(names)[dist.get_rank() :: dist.get_world_size()]]
    shares = on_every_rank(
        lambda: {path.name: save_folder.checksum(path) for path in mine if path.is_file()},
        f"cannot read {directory}",
    )
    return {name: checksum for share in shares for name, checksum in share.items()}


def save(trainer: Trainer, seal: Callable[..., None]) -> None:
    """Write the checkpoint under another name, and point to it only once it is whole."""
    root = Path(trainer.args.save)
    final = save_folder.step_folder(root, trainer.iteration)
    draft = final.with_name(f"{final.name}.unfinished")
    what = f"cannot save step {trainer.iteration} to {root}, where the earlier checkpoints are still whole"

    def begin() -> None:
        for stale in root.glob("iter_*.unfinished"):
            shutil.rmtree(stale)
        draft.mkdir(parents=True)

    def publish() -> None:
        if final.exists():  # what a save that was cut short has left
            shutil.rmtree(final)
        draft.rename(final)
        write_atomically(root / save_folder.TRACKER, str(trainer.iteration))

    if trainer.args.overlap_param_gather:
        for chunk in trainer.model:
            chunk.start_param_sync(force_sync=True)
    try:
        on_rank_zero(begin, what)
        on_every_rank(lambda: sharded.save(_state(trainer, is_loading=False), draft), what)
        files = _checksums(draft, on_rank_zero(lambda: os.listdir(draft), what))
        entries = {"step": trainer.iteration, "consumed_samples": trainer.consumed_samples}
        relied_on = {**entries, "model": _shape(trainer), "files": files}
        seal(draft, relied_on | {"checksum": _checksum_of(relied_on)})
        on_rank_zero(publish, what)
    except InputError:
        if dist.get_rank() == 0:
            shutil.rmtree(draft, ignore_errors=True)
            if not final.exists():
                save_folder.end_save(root, trainer.iteration)
        dist.barrier()  # the first rank to end may end them all
        raise


def load(trainer: Trainer, directory: Path) -> int:
    from megatron.core import dist_checkpointing

    metadata = metadata_file.read(directory)
    if metadata is None or not all(type(metadata.get(name)) is kind for name, kind in _RELIED_ON.items()):
        raise InputError(
            f"{directory} is corrupt, or was not saved by `megatron-det pretrain`: it lacks our "
            f"{metadata_file.FILE}. Resume from an earlier checkpoint with --ckpt-step, or with the "
            "script that saved this one."
        )
    found = _checksums(directory, metadata["files"])
    damaged = sorted(name for name, checksum in metadata["files"].items() if found.get(name) != checksum)
    if metadata.get("checksum", _checksum_of(metadata)) != _checksum_of(metadata):  # older ones have none
        damaged = [metadata_file.FILE]
    if damaged:
        raise InputError(
            f"The checkpoint {directory} is corrupt: {damaged[0]} is missing or has changed since it was saved. "
            "Resume from an earlier one with --ckpt-step and another --save folder."
        )
    if save_folder.step_of(directory) not in (0, metadata["step"]):
        raise InputError(f"{directory} holds step {metadata['step']}. Give the folder its own name back.")
    then, now = metadata["model"], _shape(trainer)
    if changes := [
        f"{name} {then.get(name)}, not {now[name]}" for name in now if then.get(name) != now[name]
    ]:
        raise InputError(
            f"{directory} holds another model ({'; '.join(changes)}). Pass the flags that it was saved with."
        )

    wanted = _state(trainer, is_loading=True)
    optimizer_state = sharded.load_optimizer_state(wanted.pop("optimizer"), directory)
    state = dist_checkpointing.load(wanted, str(directory))
    for index, chunk in enumerate(trainer.model):
        chunk.module.load_state_dict(state[f"model{index}"])
    trainer.optimizer.load_state_dict(optimizer_state)
    trainer.iteration, trainer.consumed_samples = metadata["step"], metadata["consumed_samples"]
    trainer.schedule.step(increment=trainer.iteration)
    return trainer.iteration
