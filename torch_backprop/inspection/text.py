"""Keeping users' text as text in TensorBoard, which reads it as Markdown."""

import html
import re


def as_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]#|])", r"\\\1", html.escape(" ".join(text.split()), quote=False))
