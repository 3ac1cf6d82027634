"""Building HTML in which text is escaped unless it is known to be markup."""

import html
from collections.abc import Iterable


class Markup(str):
    """What `tag` returns. Any other string is text."""


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """An element. A child may be None or a list. `class_` and `text_anchor` give `class` and `text-anchor`."""
    settings = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escape(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{settings}>{_join(children)}</{name}>")


def table(header: Iterable[object], rows: Iterable[Iterable[object]]) -> Markup:
    head = tag("thead", tag("tr", [tag("th", cell) for cell in header]))
    return tag("table", head, tag("tbody", [tag("tr", [tag("td", cell) for cell in row]) for row in rows]))


def shortened(text: str, length: int) -> str:
    """The end of a name says most about it."""
    return text if len(text) <= length else "…" + text[1 - length :]


def _join(children: Iterable[object]) -> str:
    return "".join(
        child if isinstance(child, Markup) else _join(child) if isinstance(child, list) else _escape(child)
        for child in children
        if child is not None
    )


def _escape(value: object) -> str:
    text = f"{value:.1f}" if isinstance(value, float) else str(value)
    if not text.isprintable():  # such as a lone surrogate, which UTF-8 cannot hold, or a change of direction
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return html.escape(text)
