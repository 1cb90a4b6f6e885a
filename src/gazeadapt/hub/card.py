"""The model card."""

import hashlib
import textwrap
from pathlib import Path
from typing import Any

FRONT_MATTER = """---
library_name: gazeadapt
tags:
- regression
- domain-adaptation
- pytorch
---
"""
UNCHECKED_FOOTER = "<!-- gazeadapt rewrites this card on each save. Delete this line to keep your edits. -->"  # 0.2.0's


def render_model_card(config: dict[str, Any], summary: str) -> str:
    """Return Markdown that states what is saved and how to load it."""
    name = config["class"]
    arguments = "".join(f", {argument}=your_{argument}" for argument in config["needs"])
    usage = f'from gazeadapt import {name}\n\nloaded = {name}.from_pretrained("directory, or owner/name"{arguments})'
    reminder = "No code is stored, so pass yours again:\n\n" if arguments else ""
    return _append_footer(
        f"{FRONT_MATTER}\n# {name}\n\nSaved with gazeadapt. No input or label is stored with it.\n\n"
        f"{_format_code_block(summary)}\n\n## Use\n\n{reminder}{_format_code_block(usage)}\n\n"
    )


def is_card_replaceable(path: Path) -> bool:
    """Return True if there is no card, or a generated one that nobody has edited."""
    if not path.exists():
        return True
    text = path.read_text(encoding="utf-8", errors="replace")
    return text == _append_footer(text.rpartition("<!--")[0]) or text.endswith(f"{UNCHECKED_FOOTER}\n")


def _append_footer(body: str) -> str:
    checksum = hashlib.sha256(body.encode()).hexdigest()[:16]
    return f"{body}<!-- gazeadapt rewrites this card on each save until you edit it. Checksum: {checksum} -->\n"


def _format_code_block(text: str) -> str:
    """Indent `text`. A class or layer name could close a fenced block, but not an indented one."""
    return textwrap.indent("\n".join(text.splitlines()), "    ")
