"""Fetching a file from its mirrors."""

import http.client
import sys
import time
import urllib.request
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path

from cl_utils.errors import DownloadError
from cl_utils.files import write_file
from cl_utils.progress import make_progress_bar

TIMEOUT = 8  # seconds without data after which the next mirror is tried
TIMEOUT_MULTIPLIERS = (1, 3, 8)  # the multiple of TIMEOUT in each round through the mirrors
REDOWNLOAD_HINT = "Delete it, and it will be downloaded again."


def fetch_url(url: str, title: str, timeout: float) -> bytes:
    request = urllib.request.Request(url, headers={"User-Agent": "continual-regularization/0.6"})
    with urllib.request.urlopen(request, timeout=timeout) as response:
        content = bytearray()
        with make_progress_bar(desc=f"Downloading {title}", total=response.length) as bar:
            while block := response.read(1 << 16):
                content += block
                bar.update(len(block))
    return bytes(content)


def download_file(
    urls: Sequence[str],
    path: Path,
    is_valid: Callable[[bytes], object],
    manual_files: str = "",
    fallback_urls: Sequence[str] = (),
) -> None:
    """Write to `path` the first response that `is_valid`. `fallback_urls` are tried after every retry of `urls`.

    `manual_files` names the files to download manually if every mirror fails.
    """
    failures: dict[str, str] = {}
    for mirrors, timeout_multiplier in product((urls, fallback_urls), TIMEOUT_MULTIPLIERS):
        if failures.keys() & mirrors:
            time.sleep(timeout_multiplier * TIMEOUT / 16)  # a busy host may need a moment
        for url in mirrors:
            try:
                content = fetch_url(url, path.name, timeout_multiplier * TIMEOUT)
            except (OSError, http.client.HTTPException) as error:
                failures[url] = str(error)
                continue
            if is_valid(content):
                write_file(path, content)
                return
            failures[url] = "wrong checksum: truncated, or another file"
    reasons = "".join(f"\n  {url}: {reason}" for url, reason in failures.items())
    if sys.platform == "darwin" and "CERTIFICATE_VERIFY_FAILED" in reasons:
        reasons += '\nA Python from python.org has no certificates until you run its "Install Certificates.command".'
    raise DownloadError(
        f"{path.name} is missing and could not be downloaded:{reasons}\nPut {manual_files or path.name} in "
        f"{path.parent}, or use --quick, which needs no download."
    )
