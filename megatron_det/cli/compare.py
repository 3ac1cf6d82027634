"""`megatron-det compare`: is the difference that a change makes rounding, or a bug?"""

import argparse
import contextlib
import dataclasses
import os
import shlex
import shutil
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from megatron_det.cli import DIFFERS, HOLDS, UNUSABLE
from megatron_det.cli.output import parser_for, print_json
from megatron_det.compat.patches import Patches
from megatron_det.errors import InputError
from megatron_det.launch import launcher
from megatron_det.report import errors_page
from megatron_det.rounding.verdict import ROUNDING, Verdict
from megatron_det.runtime import outputs
from megatron_det.runtime.flags import add_nproc, count
from megatron_det.text import printable
from megatron_det.verify import bisection, launches
from megatron_det.verify.commits import Repository
from megatron_det.verify.versions import Baseline, Version

_DESCRIPTION = """\
Run a job before and after a change, from the same weights and data, and answer `identical`,
`rounding` or `differs`. The change is a commit, other flags, or another number of ranks. ARGS are
the script's and ours, or without a script those of `megatron-det pretrain`."""

_EPILOG = """\
Exit status: 0 identical, or rounding with --allow-rounding; 1 otherwise; 2 if it cannot tell.
Like verify, it destroys no file. The launches print to standard error.

Example:
  megatron-det compare --train-iters 2 --num-layers 2 --with "--micro-batch-size 4" --allow-rounding"""


def _parser() -> argparse.ArgumentParser:
    usage = '%(prog)s [--nproc N] [--base REV] [--with "FLAGS"] [--with-nproc N] [[-m] SCRIPT] ARGS'
    parser = parser_for("compare", _DESCRIPTION, _EPILOG, usage=usage)
    add = parser.add_argument
    add_nproc(parser)
    add("-m", action="store_true", help="SCRIPT names a module, as for `python -m`")
    add("--base", metavar="REV", help="before is this commit, and after is the working tree")
    add(
        "--repo",
        type=Path,
        metavar="DIR",
        help="the repository of --base (default: the one that holds SCRIPT)",
    )
    add("--with", dest="more", metavar='"FLAGS"', help="after has these flags too, which override ARGS")
    add("--with-nproc", type=count, metavar="N", help="after has this many ranks")
    add("--allow-rounding", action="store_true", help="a difference of rounding gives exit status 0")
    add("--bisect", action="store_true", help="find the first commit after REV at which the comparison fails")
    add("--compare-steps", type=count, default=2, metavar="N", help="compare so many steps (default: 2)")
    add("--html", metavar="FILE", help="also draw each module's error against its noise, on one page")
    add("--run-dir", type=Path, metavar="DIR", help="keep the launches' files under DIR")
    return parser


def _parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Our own flags, and those of the launches. argparse would take a lone flag after --with for one of ours."""
    end = argv.index("--") if "--" in argv else len(argv)
    words = iter(argv[:end])
    joined = [f"--with={next(words, '')}" if word == "--with" else word for word in words]
    args, flags = _parser().parse_known_args(joined)
    try:
        args.more = shlex.split(args.more or "")
    except ValueError as error:
        raise InputError(f"cannot read the flags of --with: {error}. Quote them as for a shell.") from None
    if not (args.base or args.more or args.with_nproc):
        raise InputError('Name the change, with --base REV, --with "FLAGS" or --with-nproc N.')
    if (args.bisect or args.repo) and not args.base:
        raise InputError(
            f"{'--bisect' if args.bisect else '--repo'} needs the commit to start from. Give --base REV."
        )
    if launcher.is_one_rank_of_a_job():
        raise InputError("compare starts its own ranks, on one machine. Run it alone, with --nproc.")
    return args, [*["-m"] * args.m, *flags, *argv[end:]]


def main(argv: Sequence[str]) -> int:
    args, flags = _parse(list(argv))
    recipe = launches.Recipe.parse(flags, "compare")
    if recipe.script is None:
        launches.Recipe.parse([*flags, *args.more], "compare")
    if args.base and not recipe.script:
        raise InputError("--base compares two versions of a script or of what it imports. Give the script.")
    if recipe.script and not (args.m or os.path.isfile(recipe.script)):
        raise InputError(
            f"There is no script {recipe.script}. Check the path; the script comes before its flags."
        )
    if args.html is not None:
        outputs.check_file("--html", args.html, [recipe.script] if recipe.script else [])
    with _tidy(), launches.workspace(args.run_dir, None) as (folder, _), contextlib.closing(recipe.launcher):
        try:
            verdict, more = _Comparison(args, recipe, folder.resolve()).run()
        except launches.LaunchFailed as failure:
            raise InputError(
                f"a launch failed with status {failure.status}, so nothing was compared."
            ) from None
    if args.html is not None:
        errors_page.write(verdict, args.html)
    print_json(verdict.to_json() | more) if args.json else print(verdict)
    if verdict.verdict is None:
        return UNUSABLE
    return HOLDS if verdict.holds(allow_rounding=args.allow_rounding) else DIFFERS


@contextlib.contextmanager
def _tidy() -> Iterator[None]:
    """No launch leaves bytecode in the working tree, and SIGTERM still removes the temporary folder."""
    with Patches() as patches:
        patches.set_item(os.environ, "PYTHONDONTWRITEBYTECODE", "1")
        previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        patches.on_undo(lambda: signal.signal(signal.SIGTERM, previous))
        yield


class _Comparison:
    def __init__(self, args: argparse.Namespace, recipe: launches.Recipe, folder: Path) -> None:
        self._args, self._folder = args, folder
        changed = dataclasses.replace(recipe, flags=[*recipe.flags, *args.more])
        self._after = Version("after", changed, args.with_nproc or args.nproc)
        before = Version("before", recipe, args.nproc)
        self._commits: list[str] = []
        if args.base:
            self._repository = Repository.holding(args.repo or Path(recipe.script or "").resolve().parent)
            base = self._repository.commit(args.base)
            self._commits = self._repository.commits_after(base) if args.bisect else []
            before = self._at(base, before)
        self._baseline = Baseline(before, folder, args.compare_steps)

    def _at(self, commit: str, version: Version) -> Version:
        (place,) = launches.claim(self._folder, [f"commit-{commit}"])
        self._repository.copy(commit, copy := place / self._repository.root.name)
        name = self._repository.subject(commit)
        return dataclasses.replace(
            version, name=printable([name]), commit=(str(self._repository.root), str(copy))
        )

    def run(self) -> tuple[Verdict, dict[str, Any]]:
        """The verdict, and the fields that the JSON report has besides."""
        verdict, allowed = self._baseline.compare(self._after), self._args.allow_rounding
        if not self._args.bisect or verdict.verdict is None or verdict.holds(allow_rounding=allowed):
            return verdict, {"commit": None, "skipped": []}
        commits = self._commits
        last = len(commits) if self._repository.has_changes() or not commits else len(commits) - 1
        found = bisection.search(last, verdict, self._judge, allow_rounding=allowed)
        subject = self._repository.subject
        commit = commits[found.index] if found.index < len(commits) else None
        notes = [
            f"The first commit that fails is {subject(commit)}" if commit else "Only the working tree fails."
        ]
        notes += [f"Skipped {subject(commits[each])}: {why}" for each, why in sorted(found.skipped.items())]
        if found.also_possible:
            notes.append(f"So it may also be {', '.join(commits[each][:7] for each in found.also_possible)}.")
        if found.verdict.verdict == ROUNDING:
            notes.append("To look past commits that change only rounding, pass --allow-rounding.")
        skipped = [commits[each] for each in sorted(found.skipped)]
        return found.verdict.noting(*notes), {"commit": commit, "skipped": skipped}

    def _judge(self, index: int) -> Verdict:
        try:
            version = self._at(self._commits[index], self._after)
            return self._baseline.compare(version)
        except (launches.LaunchFailed, InputError):
            return Verdict(None, "it does not run.")
        finally:
            shutil.rmtree(self._folder / f"commit-{self._commits[index]}", ignore_errors=True)
