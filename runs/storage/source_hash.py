"""One hash of all the source that a command loads. `python tests/update_source_hash.py` stores that of the release."""

import inspect
import io
import json
import sys
import time
import tokenize
import traceback
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from cl_utils import IMPORT_TIME
from cl_utils.files import compute_md5

STORED_HASHES = Path(__file__).with_name("source_hashes.json")  # by the name of the script
SHARED_MODULES = ("common", "cl_utils", "runs")
PROJECT_MODULES = (*SHARED_MODULES, "activity_reg", "reg_shortcomings")


@cache
def hash_tokens(text: str) -> str:
    """Return a hash of the Python code `text`, without its comments and blank lines."""
    with suppress(tokenize.TokenError, SyntaxError):  # a file that is being edited is hashed verbatim
        tokens = tokenize.generate_tokens(io.StringIO(f"{text}\n").readline)
        text = "\0".join(token.string for token in tokens if token.type not in (tokenize.COMMENT, tokenize.NL))
    return compute_md5(text.encode())[:12]


def list_source_files(script: Path) -> list[Path]:
    names = sorted(name for name in list(sys.modules) if name.partition(".")[0] in SHARED_MODULES)
    return [script, *(Path(inspect.getfile(sys.modules[name])) for name in names)]


def compute_source_hash(script: Path) -> str:
    """Return the hash of `script` and of the shared modules, as they now are on the disk."""
    texts = [path.read_text("utf-8-sig", "replace") for path in list_source_files(script)]
    return hash_tokens(repr([hash_tokens(text) for text in texts]))


def list_stale_files(script: Path) -> list[Path]:
    """Return the source files that may have changed since Python loaded them."""
    stale = [path for path in list_source_files(script) if IMPORT_TIME < path.stat().st_mtime <= time.time()]
    for frame, _ in traceback.walk_stack(None):  # the script is loaded seconds before IMPORT_TIME, so compare its code
        is_script = frame.f_code.co_name == "<module>" and frame.f_code.co_filename == str(script)
        if is_script and frame.f_code != compile(script.read_bytes(), str(script), "exec", dont_inherit=True):
            stale.append(script)
    return stale


def hash_modified_source(script_name: str, script: Path) -> str:
    """Return "" if `script` and the shared modules are unmodified, and else a hash that identifies the loaded code."""
    source_hash = compute_source_hash(script)
    change_times = [path.stat().st_mtime_ns for path in list_stale_files(script)]
    if change_times:
        return hash_tokens(repr((source_hash, max(change_times))))
    return "" if source_hash == json.loads(STORED_HASHES.read_text())[script_name] else source_hash


def hash_definitions(definitions: Iterable[Any]) -> str:
    """Return a hash of the names of these classes and functions, and of the text of those that are not ours."""
    parts = []
    for definition in definitions:
        if isinstance(definition, partial):
            parts += [hash_definitions([definition.func]), repr((definition.args, definition.keywords))]
            continue
        parts.append(getattr(definition, "__name__", type(definition).__name__))
        if str(definition.__module__).partition(".")[0] not in PROJECT_MODULES:
            members = vars(definition).values() if isinstance(definition, type) else ()  # a notebook has only theirs
            for item in (definition, *filter(inspect.isfunction, members)):
                with suppress(OSError, TypeError):
                    parts.append(hash_tokens(inspect.getsource(item)))
    return hash_tokens(repr(parts))
