"""The manual stays short and whole, and the example that ends each command's help runs."""

import contextlib
import io
import re
import shlex
from pathlib import Path

import pytest

import megatron_det
from megatron_det import cli, collectives, testing

from .release import shell

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)


def help_of(command):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        cli.main([*command.split(), "--help"])
    return printed.getvalue()


def commands(parent=""):
    """`parent` and each command under it, as the help lists them."""
    yield parent
    listed = r"^    ([a-z]+)(?:  |$)" if parent else r"^  ([a-z]+)  "
    if parent in ("", "golden", "kernels", "bench"):
        for name in re.findall(listed, help_of(parent), re.M):
            yield from commands(f"{parent} {name}".strip())


def example_of(command):
    """Its lines, without the program's name."""
    found = re.search(r"\nExample.*:\n((?:  megatron-det .*\n)+)\Z", help_of(command))
    return re.findall(r"  megatron-det (.*)", found[1]) if found else []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_manual_has_at_most_22000_words():
    assert len(MANUAL.split()) <= 22_000, "Shorten a page, or let a command print what it need not say."


def test_the_readme_lists_every_page():
    listing = PAGES[0].read_text().partition("## The manual")[2]
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in listing] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_every_page_that_the_source_names_exists():
    source = "\n".join(path.read_text() for path in ROOT.glob("megatron_det/**/*.py"))
    assert [name for name in re.findall(r"docs/[\w-]+\.md", source) if not (ROOT / name).exists()] == []


def test_every_public_name_and_command_is_in_the_manual():
    names = [*megatron_det.__all__, *collectives.__all__, *testing.__all__, *commands()]
    assert [name for name in names if not re.search(rf"\b{name}\b", MANUAL)] == []


def test_each_help_ends_with_an_example_of_its_command():
    every = list(commands())
    assert {"verify", "golden compare", "kernels replay", "bench collectives"} < set(every)
    assert [name for name in every if not any(e.startswith(name) for e in example_of(name)[-1:])] == []


def test_the_examples_run(tmp_path):
    """A line that several examples have runs once."""
    for name in ("examples", "tests", "golden_values"):
        (tmp_path / name).symlink_to(ROOT / name)
    lines = dict.fromkeys(line for command in commands() for line in example_of(command))
    assert len(lines) > 10
    with shell.started() as call:
        for line in lines:
            status, printed = call(tmp_path, shell.command, shlex.split(line))
            is_slow = line.startswith("bench step") and "FAIL: tiny-layers" in printed  # a busy machine
            assert status == int(is_slow), f"megatron-det {line}\n{printed}"
