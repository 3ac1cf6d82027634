"""Turning the ranks' logs into a sentence about what went wrong. Pure functions."""

import collections
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_det.collectives.log import Entry, format_site
from megatron_det.text import name_ranks

#: What a rank's monitor publishes: `groups` maps a name to its `collectives` count and `entries`;
#: `now` is where the rank is, and what it awaits; `failure` is the diagnosis that it has already raised, if any.
Report = Mapping[str, Any]

_DIGEST_BYTES, _CALL_BYTES = 16, 512
_MOST_LINES = 8


def encode_call(entry: Entry) -> Tensor:
    """A message of fixed size: a digest of the call, and its description."""
    digest = hashlib.sha256(repr(entry.call).encode()).digest()[:_DIGEST_BYTES]
    text = f"{entry.call} at {format_site(entry.site)[-250:]}".encode(errors="replace")
    return torch.frombuffer(bytearray((digest + text)[:_CALL_BYTES].ljust(_CALL_BYTES)), dtype=torch.uint8)


def compare_calls(rows: Tensor, ranks: Sequence[int]) -> str | None:
    """What each rank issued, unless the rows from `encode_call` are all the same call."""
    if (rows[:, :_DIGEST_BYTES] == rows[0, :_DIGEST_BYTES]).all():
        return None
    texts = [bytes(row[_DIGEST_BYTES:].tolist()).decode(errors="replace").rstrip() for row in rows]
    return _mismatch(dict(zip(ranks, texts, strict=True)), "")


def diagnose(
    group: str,
    rank: int,
    stuck: Mapping[str, Any],
    answers: Mapping[int, Report],
    silent: Mapping[int, Report | None],
) -> str:
    """Why the operation `stuck` of `rank` did not complete.

    `answers` has the ranks involved that answered, and `silent` the others, with their last report if any.
    """
    findings = []
    if dead := [peer for peer, report in silent.items() if not (report and report["failure"])]:
        findings.append(
            f"Died: {name_ranks(dead)} did not answer. The process has ended, is frozen or is cut off from "
            "the network; its own output may say why."
        )
    logs = {peer: report["groups"].get(group, _UNUSED) for peer, report in answers.items()}
    late: list[int] = []
    if stuck["collective"]:
        findings += _first_mismatch(logs)
        late = [peer for peer, log in logs.items() if log["collectives"] < stuck["sequence"]]
    elif stuck["peer"] in logs:
        other = _counterpart(logs[stuck["peer"]], rank, stuck)
        if other is None:
            late = [stuck["peer"]]
        elif _contents(other) != _contents(stuck):
            findings.append(_mismatch({rank: _located(stuck), stuck["peer"]: _located(other)}, ""))
    if late:
        findings.append(
            f"Not arrived: {name_ranks(late)} did not reach this operation, being slow or stuck elsewhere."
            + _grouped({peer: answers[peer]["now"] for peer in late})
        )
    failed = {peer: report["failure"] for peer, report in silent.items() if report and report["failure"]}
    if not findings:
        failed |= {peer: report["failure"] for peer, report in answers.items() if report["failure"]}
    if failed:
        findings.append(f"Failed earlier: {name_ranks(failed)} gave up, because:\n{failed[min(failed)]}")
    return "\n".join(findings) or (
        "Every rank is alive and issued the same operation. A device or the network has stalled, or the "
        "operation needs a longer timeout."
    )


_UNUSED: Mapping[str, Any] = {"collectives": 0, "entries": []}


def _first_mismatch(logs: Mapping[int, Mapping[str, Any]]) -> list[str]:
    by_number: dict[int, dict[int, Any]] = collections.defaultdict(dict)
    for peer, log in logs.items():
        for entry in log["entries"]:
            if entry["collective"]:
                by_number[entry["sequence"]][peer] = entry
    for number, entries in sorted(by_number.items()):
        # What completed everywhere was harmless, such as the same elements in another shape.
        completed = all(entry["finished"] for entry in entries.values())
        if not completed and len({entry["text"] for entry in entries.values()}) > 1:
            calls = {peer: _located(entry) for peer, entry in entries.items()}
            return [_mismatch(calls, f" as number {number}")]
    return []


def _counterpart(log: Mapping[str, Any], rank: int, stuck: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The peer's receive for this send, or its send for this receive."""
    for entry in reversed(log["entries"]):
        opposite = not entry["collective"] and entry["name"] != stuck["name"] and entry["peer"] == rank
        if opposite and (entry["tag"], entry["sequence"]) == (stuck["tag"], stuck["sequence"]):
            return entry
    return None


def _contents(message: Mapping[str, Any]) -> str:
    return message["text"].partition("(")[2].rpartition(",")[0]


def _located(entry: Mapping[str, Any]) -> str:
    return f"{entry['text']} at {entry['site']}"


def _mismatch(calls: Mapping[int, str], where: str) -> str:
    return f"Mismatch: the ranks issued different operations{where}.{_grouped(calls)}"


def _grouped(texts: Mapping[int, str]) -> str:
    """One line for each distinct text, with the ranks that have it. The odd ones out come first."""
    ranks = collections.defaultdict(list)
    for rank, text in sorted(texts.items()):
        ranks[text].append(rank)
    lines = [f"\n  {name_ranks(ranks[text])}: {text}" for text in sorted(ranks, key=lambda t: len(ranks[t]))]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES - 1 : -1] = [f"\n  and {len(lines) - _MOST_LINES} more variants"]
    return "".join(lines)
