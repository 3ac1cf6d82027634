"""Checking source against a manifest. Nothing is imported, so no GPU is needed."""

import ast
import enum
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from megatron_det.compat import probes
from megatron_det.errors import InputError
from megatron_det.kernels import installed, manifest, records, signatures, user_manifest
from megatron_det.kernels.entry import TORCH, Entry
from megatron_det.kernels.history import Base, NoBase
from megatron_det.kernels.scan import Kernel, read_source, read_sources, scan
from megatron_det.kernels.syntax import Module, digest

Key = tuple[str, str]


class Problem(enum.StrEnum):
    UNREGISTERED = "unregistered"
    STALE = "stale"
    NO_TEST = "no test"
    CHANGED = "changed"


@dataclass(frozen=True)
class Finding:
    """`kind` is a `Problem` or a hazard."""

    kind: str
    source: str
    name: str
    line: int
    text: str

    def __str__(self) -> str:
        return f"{self.source}:{self.line}: {self.kind}: {self.name}. {self.text}".rstrip()


@dataclass
class Report:
    """Only `problems` fail the check. `notes` say what was skipped, and what is new in an unknown release."""

    kernels: int = 0
    problems: list[Finding] = field(default_factory=list)
    hazards: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def fail(self, problem: Problem, subject: Kernel | Entry, text: str) -> None:
        self.problems.append(
            Finding(problem, subject.source, subject.name, getattr(subject, "line", 1), text)
        )


def _by_key(items: Iterable[Kernel] | Iterable[Entry]) -> dict[Key, Kernel | Entry]:
    return {(item.source, item.name): item for item in items}


def check_installed(base: str | None = None) -> Report:
    """This package and the installed Megatron, against the built-in manifest."""
    report, entries = Report(), manifest.entries()
    own = [entry for entry in entries if entry.source.startswith("megatron_det/")]
    kernels = installed.own_kernels()
    _compare(report, kernels, own, "Add it to megatron_det/kernels/families.")
    _find_stale(report, kernels, own)
    if (installed.OWN_ROOT / "pyproject.toml").is_file() and (installed.OWN_ROOT / "tests").is_dir():
        _find_missing_tests(report, installed.OWN_ROOT, own)
        sources = read_sources(installed.OWN_ROOT, [installed.OWN_ROOT / "megatron_det/numerics"])
        _find_changed(report, installed.OWN_ROOT, sources, kernels, own, base)
    else:
        report.notes.append("Skipped megatron_det's test files and history: it is installed without them.")
    _report_old_gpu_runs(report, kernels, own)

    theirs = [entry for entry in entries if entry.source.startswith("megatron/")]
    check_release(report, str(probes.megatron_version()), installed.megatron_kernels(), theirs)
    for entry in entries:
        if not (entry.cases or entry.test or entry.exempt or entry.refused):
            report.fail(Problem.NO_TEST, entry, "Give it a case, or a reason to be exempt or refused.")
    _find_misfits(report, entries, {*_by_key(kernels), *_by_key(installed.megatron_kernels())})
    return report


def check_release(report: Report, version: str, kernels: Sequence[Kernel], entries: Sequence[Entry]) -> None:
    """An entry may belong to any known release, and the installed one may be none of them."""
    _compare(
        report, kernels, entries, "Nothing is known of its determinism: `megatron-det verify` tests a run."
    )
    known, found = records.releases(), _by_key(kernels)
    anywhere = set(found).union(*known.values())
    for entry in entries:
        key = entry.source, entry.name
        if key not in anywhere or (key in known.get(version, ()) and key not in found):
            report.fail(Problem.STALE, entry, f"megatron-core {version} does not have it. Remove the entry.")
    if version in known:
        for kernel in kernels:
            key = kernel.source, kernel.name
            if known[version].get(key, kernel.digest) != kernel.digest:
                fix = (
                    "Repeat its cases with `kernels replay`, then record the release again; or reinstall it."
                )
                report.fail(Problem.CHANGED, kernel, f"It is not as in megatron-core {version}. {fix}")
        return
    nearest = max(known, key=lambda release: len(known[release].keys() & found.keys()))
    seen = {(key, value) for digests in known.values() for key, value in digests.items()}
    registered = _by_key(entries)
    new = [kernel for kernel in kernels if (kernel.source, kernel.name) not in registered]
    changed = [k for k in kernels if k not in new and ((k.source, k.name), k.digest) not in seen]
    report.notes.append(
        f"megatron-core {version} is not a known release ({', '.join(known)}). It has {len(new)} new kernels and "
        f"{len(changed)} changed ones, and lacks {len(known[nearest].keys() - found.keys())} of {nearest}'s."
    )
    report.notes += [f"Changed since a known release: {kernel.source}: {kernel.name}" for kernel in changed]


def check_paths(paths: Sequence[Path], manifest_file: Path | None = None, base: str | None = None) -> Report:
    """A user's own kernels, against their own manifest. With no `paths`, the manifest's folder is read."""
    manifest_file = manifest_file or user_manifest.find(list(paths))
    entries = user_manifest.read(manifest_file) if manifest_file else []
    root = manifest_file.absolute().parent if manifest_file else Path.cwd()
    paths = paths or [root]
    sources = read_sources(root, paths)
    if not sources:
        raise InputError(f"There is no Python, CUDA or HIP source in {', '.join(map(str, paths))}.")
    report, kernels = Report(), scan(sources)
    folders = [Path(os.path.abspath(path)) for path in paths]
    entries = [
        entry
        for entry in entries
        if entry.source == user_manifest.OPERATORS
        or any(Path(os.path.abspath(root / entry.source)).is_relative_to(folder) for folder in folders)
    ]
    _compare(report, kernels, entries, f"Add it to {manifest_file or user_manifest.DEFAULT_NAME}.")
    _find_stale(report, kernels, entries)
    for entry in entries:
        if not (entry.test or entry.exempt or entry.refused):
            report.fail(Problem.NO_TEST, entry, "Give it a test, or a reason to be exempt or refused.")
    _find_missing_tests(report, root, entries)
    _find_changed(report, root, sources, kernels, entries, base)
    return report


def _compare(report: Report, kernels: Sequence[Kernel], entries: Sequence[Entry], fix: str) -> None:
    report.kernels += len(kernels)
    registered = {(entry.source, entry.name): entry for entry in entries}
    for kernel in kernels:
        entry = registered.get((kernel.source, kernel.name))
        if entry is None:
            report.fail(Problem.UNREGISTERED, kernel, fix)
        said = (
            " ".join(filter(None, [entry.refused and "Refused.", entry.exempt, entry.note])) if entry else ""
        )
        report.hazards += [Finding(h, kernel.source, kernel.name, kernel.line, said) for h in kernel.hazards]


def _find_stale(report: Report, kernels: Sequence[Kernel], entries: Sequence[Entry]) -> None:
    found = _by_key(kernels)
    for entry in entries:
        if (entry.source, entry.name) not in found and entry.source != user_manifest.OPERATORS:
            report.fail(Problem.STALE, entry, "The file has no such kernel. Rename or remove the entry.")


def _test_digest(text: str | None, test: str) -> str | None:
    """Of the test's whole file, since its fixtures and tables are part of it. None if it does not exist."""
    path, *names = test.partition("[")[0].split("::")
    if text is None or not path.endswith(".py"):
        return text
    module = Module(path, text)
    scopes = {name for name, node in module.scopes if not isinstance(node, ast.Assign)}
    return digest([module.tree]) if not names or ".".join(names) in scopes else None


def _read_test(root: Path, test: str) -> str | None:
    path = root / test.partition("::")[0]
    return _test_digest(read_source(path) if path.is_file() else None, test)


def _find_missing_tests(report: Report, root: Path, entries: Sequence[Entry]) -> None:
    for entry in entries:
        if entry.test and _read_test(root, entry.test) is None:
            report.fail(
                Problem.NO_TEST, entry, f"Its test {entry.test} does not exist. Write it, or fix the name."
            )


def _find_changed(
    report: Report,
    root: Path,
    sources: Mapping[str, str],
    kernels: Sequence[Kernel],
    entries: Sequence[Entry],
    revision: str | None,
) -> None:
    try:
        base = Base(root, revision)
    except NoBase as reason:
        report.notes.append(f"Skipped the comparison with a base revision: {reason}.")
        return
    earlier = {source: base.text(source) or "" for source in base.changed() & sources.keys()}
    before = {(k.source, k.name): k.digest for k in scan({**sources, **earlier})} if earlier else {}
    now = {(kernel.source, kernel.name): kernel for kernel in kernels}
    for entry in entries:
        kernel = now.get((entry.source, entry.name))
        tests = [entry.test] * bool(entry.test) + ["megatron_det/kernels/families/own.py"] * bool(entry.cases)
        if kernel is None or not tests or before.get((entry.source, entry.name)) in (None, kernel.digest):
            continue
        if all(
            _test_digest(base.text(test.partition("::")[0]), test) == _read_test(root, test) for test in tests
        ):
            text = f"It changed since {base.commit[:10]}, and {tests[0]} did not. Cover the change there."
            report.fail(Problem.CHANGED, kernel, text)


def _report_old_gpu_runs(report: Report, kernels: Sequence[Kernel], entries: Sequence[Entry]) -> None:
    now = {(kernel.source, kernel.name): kernel.digest for kernel in kernels}
    for entry in entries:
        replayed = {run["passed"][case.id] for run in manifest.gpu_runs_of(entry) for case in entry.cases}
        if replayed and now.get((entry.source, entry.name)) not in replayed:
            report.notes.append(f"{entry.id} has changed since its cases were repeated on a GPU.")


def _find_misfits(report: Report, entries: Sequence[Entry], present: set[Key]) -> None:
    for entry in entries:
        if entry.source == TORCH or (entry.source, entry.name) not in present:
            continue
        for case in entry.cases:
            if not signatures.has_target(case):
                report.fail(Problem.NO_TEST, entry, f"Its case calls {case.target}, which does not exist.")
            elif wrong := signatures.misfit(case):
                report.fail(Problem.NO_TEST, entry, f"Its case does not fit {wrong}.")
