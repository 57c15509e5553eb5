"""One patch that plants many changes in llama.cpp, each behind a switch."""

import difflib
from pathlib import Path


def write_edits(tree, path, switch, edits):
    """Each edit is a file, `after`, `old` and `new`: the first `old` after `after` becomes `new`."""
    texts = {}
    for file, after, old, new in edits:
        text = texts.get(file) or (tree / file).read_text()
        start = text.index(old, text.index(after))
        texts[file] = text[:start] + new + text[start + len(old) :]
    lines = []
    for file, text in texts.items():
        sides = (each.splitlines(keepends=True) for each in ((tree / file).read_text(), switch + text))
        lines += difflib.unified_diff(*sides, f"a/{file}", f"b/{file}")
    Path(path).write_text("".join(lines))
    return path
