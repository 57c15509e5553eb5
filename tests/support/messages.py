"""List the errors and warnings in a llama.cpp tree that no rule matches, and that are new since the default pin."""

import argparse
import hashlib
import re
import sys
from pathlib import Path

from harness.parsers.troubles import RUN_RULES
from tests.support.command import FIXTURES

ACCEPTED = FIXTURES / "unmatched_messages.txt"
_BACKENDS = ("cpu", "cuda", "hip", "vulkan", "sycl", "metal", "musa", "cann", "opencl", "rpc")
_TOOLS = ("tools/cli", "tools/mtmd", "tools/rpc", "tools/server")
_FOLDERS = ("src", "common", *_TOOLS, *(f"ggml/src/ggml-{each}" for each in _BACKENDS))
_CALL = re.compile(
    r"(?:(?:_ERR|_ERROR|_WARN|_WRN|runtime_error|invalid_argument)\(|fprintf\(stderr,|std::cerr <<)"
    r'(?:\*?slot, )?(?:"%s(?:\\n)?",\s*)?(?:\w*format\()?\s*((?:"(?:[^"\\\n]|\\.)*"\s*)+)'
)
_PLACEHOLDER = re.compile(r"%[-+ #\d.*]*[hlz]*([a-zA-Z])")


def messages_in(tree):
    """Return the file of each message, with sample values in its placeholders."""
    files = [*tree.glob("ggml/src/*.c*"), *(path for each in _FOLDERS for path in (tree / each).rglob("*.[cm]*"))]
    found = {}
    for path in sorted(each for each in files if each.suffix in (".c", ".cpp", ".cu", ".m")):
        for literals in _CALL.findall(path.read_text(errors="replace")):
            text = re.sub(r'"\s*"', "", literals.strip())[1:-1].replace("\\n", " ").replace('\\"', '"')
            found.setdefault(_PLACEHOLDER.sub(lambda each: "x" if each[1] == "s" else "1", text).strip(), path)
    return found


def unmatched_in(tree):
    found = messages_in(tree).items()
    return {text: path for text, path in found if not any(rule.regex.search(text) for rule in RUN_RULES)}


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def new_in(tree):
    accepted = set(ACCEPTED.read_text().split())
    return {text: path for text, path in unmatched_in(tree).items() if digest(text) not in accepted}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tree", type=Path)
    parser.add_argument("--accept", action="store_true", help="store the unmatched messages as known")
    asked = parser.parse_args()
    if asked.accept:
        digests = sorted(set(map(digest, unmatched_in(asked.tree))))
        ACCEPTED.write_text("".join(" ".join(digests[at : at + 13]) + "\n" for at in range(0, len(digests), 13)))
    for text, path in (new := new_in(asked.tree)).items():
        print(f"{path.relative_to(asked.tree)}: {text}")
    return int(bool(new))


if __name__ == "__main__":
    sys.exit(main())
