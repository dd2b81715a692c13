"""What the pages of a conversion and of an audit are built from. They load nothing else."""

import base64
import html
import io
from collections.abc import Iterable
from typing import Any

from numpy.typing import NDArray

from convert.formats.record import Labels
from convert.report import contact_sheet

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem;
  color: #1c2128; overflow-wrap: anywhere }
h1 { font-size: 1.5rem } h2 { font-size: 1.1rem; margin-top: 2rem }
table { border-collapse: collapse; width: 100% } th { text-align: left; white-space: nowrap }
td:first-child { white-space: pre-wrap }
td, th { padding: .2rem .8rem .2rem 0; border-bottom: 1px solid #e3e6ea }
.bar { background: #2f6fba; height: .8rem; min-width: 1px } td:has(.bar) { width: 40% }
.verdict { background: #eef4fb; padding: .8rem 1rem; border-left: 4px solid #2f6fba }
.scroll { max-height: 22rem; overflow: auto } .row { display: flex; flex-wrap: wrap; gap: 1rem }
figure { margin: 0; font-size: .8rem } .thumbnail { width: 128px }
.thumbnail img { width: 128px; height: 128px; object-fit: contain; background: #f2f4f6 }
section { border-top: 1px solid #e3e6ea; margin-top: 1rem } h3 { font-size: .95rem }
.fault { background: #fbe9e7; color: #a4261b; margin-left: .6rem; padding: .1rem .5rem }
svg { max-width: 100% } svg text { font-size: 11px; fill: #57606a }
"""


class Markup(str):
    """Text that is HTML already. Any other string is escaped on its way into the page."""


def tag(name: str, /, *content: str, **attributes: object) -> Markup:
    pairs = "".join(f' {k.rstrip("_")}="{html.escape(str(v))}"' for k, v in attributes.items())
    inner = "".join(part if isinstance(part, Markup) else html.escape(part) for part in content)
    return Markup(f"<{name}{pairs}>" + ("" if name in ("img", "meta") else f"{inner}</{name}>"))


def page(title: str, body: Iterable[Markup]) -> str:
    head = (
        tag("meta", charset="utf-8"),
        tag("meta", **{"http-equiv": "Content-Security-Policy"}, content=_POLICY),
        tag("meta", name="viewport", content="width=device-width"),
        tag("title", title),
        tag("style", Markup(_STYLE)),
    )
    content = tag("body", tag("h1", title), *body)
    return "<!doctype html>\n" + tag("html", tag("head", *head), content, lang="en")


def picture(pixels: NDArray[Any], labels: Labels, *caption: str) -> Markup:
    jpeg = io.BytesIO()
    contact_sheet.thumbnail(pixels, labels, 128).save(jpeg, "JPEG", quality=85)
    source = "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()
    image = tag("img", src=source, alt="")
    return tag("figure", image, tag("figcaption", *caption), class_="thumbnail")
