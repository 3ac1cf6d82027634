"""Finding the operator at fault in two runs' files from `--trace-operators`. docs/formats.md defines them."""

import base64
import dataclasses
import json
import shlex
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from megatron_det.errors import InputError, other_format
from megatron_det.files import read_text
from megatron_det.trace.matching import UNPAIRED, Match, Side
from megatron_det.trace.origin import Origin, is_inside
from megatron_det.trace.search import Finding

FORMAT_VERSION = 1
RUNS, ALLOCATES, COMMUNICATES, RETURNS = "runs", "allocates", "communicates", "returns"

Event = dict[str, Any]
Pair = tuple[Event, Event]


def file_beside(trace_file: Path) -> Path:
    return trace_file.with_suffix(".operators.jsonl")


def with_operator(origin: Origin, found: Match, first: Finding) -> Origin:
    """The origin with its operator, if both runs looked inside its module at its step."""
    if not origin.target or (partner := int(first.side.partner[first.index])) == UNPAIRED:
        return origin
    sides = (found.a, partner), (found.b, first.index)
    paths = [file_beside(side.files[side.file_number(index)].path) for side, index in sides]
    try:
        a, b = (_events(path, origin, *side) for path, side in zip(paths, sides, strict=True))
        if a is None or b is None:
            flag = f"--trace-operators {shlex.quote(origin.target)}"
            return dataclasses.replace(
                origin, advice=[*origin.advice, f"To find the operator, rerun both with {flag}."]
            )
        return _explain(origin, a, b)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise _damaged(f"{paths[0]} or {paths[1]}") from None


def _damaged(path: object) -> InputError:
    return InputError(
        f"{path} is damaged. Copy the run folder again, or remove the file to compare without it."
    )


def _events(path: Path, origin: Origin, side: Side, index: int) -> list[Event] | None:
    """Those of the microbatch of the side's event."""
    if not path.exists():
        return None
    head, _, body = read_text(path).strip().partition("\n")
    try:
        header = json.loads(head)
        version = header["format_version"]
        if version == FORMAT_VERSION and header["checksum"] != zlib.crc32(body.strip().encode()):
            raise ValueError
    except (ValueError, KeyError, TypeError, RecursionError):
        raise _damaged(path) from None
    if version != FORMAT_VERSION:
        raise other_format(path, version, FORMAT_VERSION)
    if header["step"] != origin.step or not is_inside(origin.module, header["module"]):
        return None
    events = json.loads(body)
    for operand in (operand for event in events for operand in event["inputs"]):
        operand["writer"] = None if operand["writer"] is None else events[operand["writer"]]
    whose = int(side.microbatch[index]), side.label_of(index).tp_rank
    return [event for event in events if (event["microbatch"], event["tp_rank"]) == whose]


def _differing(pair: Pair, part: str) -> list[Pair]:
    return [(a, b) for a, b in zip(pair[0][part], pair[1][part], strict=False) if a["digest"] != b["digest"]]


def _explain(origin: Origin, a: list[Event], b: list[Event]) -> Origin:
    pairs, parting = [], None
    for pair in zip(a, b, strict=False):
        if pair[0]["name"] != pair[1]["name"]:
            parting = pair
            break
        pairs.append(pair)

    # An operator with equal inputs comes first: one that fills part of a new tensor reads and leaves garbage.
    suspects = [pair for pair in pairs if _differing(pair, "outputs")]
    if culprit := next((pair for pair in suspects if not _differing(pair, "inputs")), None):
        event = culprit[1]
        how = (
            "equal inputs"
            if culprit[0]["numbers"] == event["numbers"]
            else "equal tensors and another number"
        )
        node = f" It ran in {event['node']}, the backward of that line." if event["node"] else ""
        summary = f"It got {how}, and its output differs.{node}"
        return _named(origin, event["name"], event, summary, _apart(*_differing(culprit, "outputs")[0]))

    readers = [pair for pair in pairs if _differing(pair, "outputs" if pair[1]["kind"] == RUNS else "inputs")]
    if readers:
        # Of several, the last to be written. Garbage in a tensor that is only written to comes from no kernel.
        reader, writer = readers[0][1], _differing(readers[0], "inputs")[-1][1]["writer"]
        if writer and writer["kind"] == COMMUNICATES:
            return _named(origin, writer["name"], writer, "The result of this collective differs.")
        source = writer if writer and writer["function"] and not writer["node"] else reader
        use = "is returned by" if reader["kind"] == RETURNS else f"reaches {reader['name']} in"
        summary = (
            "No operator made the difference, so a kernel outside torch's dispatcher did, or memory was read "
            f"before it was written. The tensor differs when it {use} {reader['function']} ({reader['location']})."
        )
        if source is writer:
            summary += f" torch last saw it in {writer['name']}, at the line above."
        return _named(origin, source["function"] or source["name"], source, summary)
    if parting:
        summary = f"Here the first run has {parting[0]['name']} instead, at {parting[0]['location']}."
        return _named(origin, parting[1]["name"], parting[1], summary)
    return dataclasses.replace(origin, evidence=[*origin.evidence, "No operator inside the module differs."])


def _named(origin: Origin, name: str, event: Event, summary: str, apart: Any = None) -> Origin:
    from megatron_det.kernels import manifest

    entries = manifest.lookup(name)
    if not entries and name.endswith((".forward", ".backward")):
        entries = manifest.lookup(name.rpartition(".")[0])
    kernels = [manifest.summary(entry) for entry in entries]
    evidence = [summary, *([_in_words(apart)] if apart else [])]
    evidence += [f"In the manifest: {k['id']}, {k['status']}. {k['remark']}".strip() for k in kernels]
    evidence += ["The manifest has no entry for it."] * (not kernels)
    evidence += [line for line in origin.evidence if not line.startswith("In the manifest")]
    advice = f"To reproduce the call by itself, rerun with --capture {shlex.quote(str(origin.target))}, then `replay`."
    return dataclasses.replace(
        origin,
        operator=name,
        location=event["location"],
        apart=apart,
        kernels=kernels,
        evidence=evidence,
        advice=origin.advice + [advice] * (origin.cause == "kernel"),
    )


def _apart(a: Event, b: Event) -> dict[str, Any] | None:
    if "sample" not in a or "sample" not in b or a["elements"] != b["elements"]:
        return None
    x, y = (np.frombuffer(base64.b64decode(each["sample"]), "<f8") for each in (a, b))
    with np.errstate(all="ignore"):
        differs = (x.view("<u8") != y.view("<u8"))[:-1]
        gaps, sums = np.abs(x - y)[:-1][differs], abs(x[-1] - y[-1])
        binade = np.ldexp(0.5, np.frexp(np.maximum(abs(x), abs(y))[:-1][differs])[1])
        ulps = gaps / (binade * b["epsilon"]) if b["epsilon"] else gaps
    sizes = {"largest": gaps.max(initial=0), "ulps": np.ceil(ulps.max(initial=0)), "of_sums": sums}
    counts = {"elements": b["elements"], "compared": len(differs), "differing": int(differs.sum())}
    return {
        "dtype": b["dtype"],
        **counts,
        **{k: float(v) if np.isfinite(v) else None for k, v in sizes.items()},
    }


def _in_words(apart: dict[str, Any]) -> str:
    is_whole = apart["compared"] == apart["elements"]
    among = (
        f"{apart['elements']:,}" if is_whole else f"{apart['compared']:,} sampled from {apart['elements']:,}"
    )
    text = f"Elements that differ: {apart['differing']:,} of {among}"
    if apart["largest"] is None or apart["ulps"] is None:
        text += ", with a NaN or an infinity"
    elif apart["differing"]:
        text += f", by at most {apart['largest']:.3g}, or {apart['ulps']:,.0f} ULP of {apart['dtype']}"
    if not is_whole and apart["of_sums"] is not None:
        text += f". The sums of all elements are {apart['of_sums']:.3g} apart"
    return f"{text}."
