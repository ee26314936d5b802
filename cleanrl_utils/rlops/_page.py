"""A report as one HTML file."""

import base64
from pathlib import Path

import jinja2

from cleanrl_utils import storage


def write(path: Path, images: dict[str, bytes], **content: object) -> None:
    """`images` are SVG files by caption. `content` fills report.html."""
    template = jinja2.Template(Path(__file__).with_name("report.html").read_text(encoding="utf-8"), autoescape=True)
    encoded = [(caption, base64.b64encode(svg).decode()) for caption, svg in images.items()]
    with storage.replacing(path) as file:
        file.write(template.render(images=encoded, **content).encode())
