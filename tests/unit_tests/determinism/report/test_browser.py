"""The page as headless Chromium lays it out."""

import html
import json
import math
import os
import re
import shutil
import subprocess

import pytest

from megatron_det.report import render

from .runs import MARKUP, compare, full_of_markup, with_trace

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on PATH")

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    *["--no-sandbox"] * (os.geteuid() == 0),  # it does not start as root otherwise
]

# The report allows no script, so the page around it does the looking.
INSPECT = """
onload = () => document.body.textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(frame => {
  const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)];
  const inside = (part, whole) => part.left >= whole.left - 1 && part.right <= whole.right + 1
    && part.top >= whole.top - 4 && part.bottom <= whole.bottom + 4;
  return {
    title: page.title,
    text: page.body.innerText,
    colour: frame.contentWindow.getComputedStyle(page.querySelector("h1")).color,
    scrolls_sideways: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    lines: all(".line").filter(line => line.getTotalLength() > 100).length,
    cut_off: all("svg text, svg path, svg rect")
      .filter(part => !inside(part.getBoundingClientRect(), part.ownerSVGElement.getBoundingClientRect()))
      .map(part => part.outerHTML.slice(0, 99)),
    foreign: all("script, img, [src], [onerror]").length,
    requests: frame.contentWindow.performance.getEntriesByType("resource").length,
  };
}));
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    losses = [2 + 5 / step for step in range(1, 3001)]
    modules = [f"decoder.layers.{n}.self_attention.core_attention.scale_mask_softmax" for n in range(300)]
    diverged = with_trace(compare(losses, [*losses[:1999], 9.0, *[math.nan] * 1000]), modules, 2000)
    pages = {
        "diverged": (diverged, 1200),
        "on a phone": (diverged, 400),
        "identical": (compare(losses[:20], losses[:20]), 1200),
        "markup": (full_of_markup(), 1200),
    }
    folder = tmp_path_factory.mktemp("browser")
    frames = "".join(
        f'<iframe width="{width}" srcdoc="{html.escape(render(comparison))}"></iframe>'
        for comparison, width in pages.values()
    )
    (folder / "all.html").write_text(f'<meta charset="utf-8"><script>{INSPECT}</script>{frames}', "utf-8")
    command = [
        CHROMIUM,
        *FLAGS,
        f"--user-data-dir={folder}/profile",
        "--dump-dom",
        (folder / "all.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=300).stdout.decode()
    return dict(
        zip(pages, json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.S)[1])), strict=True)
    )


@pytest.mark.parametrize("name", ["diverged", "on a phone", "identical", "markup"])
def test_the_page_is_drawn_whole_and_loads_nothing(seen, name):
    page = seen[name]
    assert page["lines"] >= 3
    assert (page["cut_off"], page["scrolls_sideways"], page["requests"]) == ([], False, 0)


def test_the_verdict_shows_in_words_and_in_colour(seen):
    assert "first at step 2,000" in seen["diverged"]["text"]
    assert "bit-identical" in seen["identical"]["text"]
    assert seen["diverged"]["colour"] != seen["identical"]["colour"]


def test_markup_in_names_is_shown_and_not_run(seen):
    page = seen["markup"]
    assert MARKUP in page["text"]
    assert (page["foreign"], page["title"]) == (0, "The runs differ, first at step 2")
