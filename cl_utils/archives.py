"""Finding and reading a zip, a tar or a directory."""

import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from cl_utils.downloads import REDOWNLOAD_HINT, download_file
from cl_utils.errors import InputError
from cl_utils.files import compute_md5


def find_archive(
    directory: Path, stem: str, urls: Sequence[str], checksum: str, manual_files: str, fallback_urls: Sequence[str] = ()
) -> Path:
    """Return the archive called `stem`: the user's copy, however it is packed, or else a download."""
    copies = [directory / f"{stem}{suffix}" for suffix in (".tar.gz", ".tgz", ".tar", ".zip", "")]
    for path in copies:
        if path.exists():
            return path
    download_file(urls, copies[0], lambda content: compute_md5(content) == checksum, manual_files, fallback_urls)
    return copies[0]


def iter_members(source: Path) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each file in `source`: a directory, zip or tar. Nothing is extracted."""
    try:
        if source.is_dir():
            yield from ((path.as_posix(), path.read_bytes()) for path in source.rglob("*") if path.is_file())
        elif source.suffix == ".zip":
            with zipfile.ZipFile(source) as packed:
                yield from ((name, packed.read(name)) for name in packed.namelist())
        else:
            with tarfile.open(source) as archive:
                for entry in iter(archive.next, None):
                    archive.members.clear()  # type: ignore[attr-defined]  # or half a million headers stay in memory
                    file = archive.extractfile(entry) if entry.isfile() else None
                    if file:
                        yield entry.name, file.read()
                while archive.fileobj.read(1 << 20):  # gzip checks its checksum at the very end
                    pass
    except (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{source} is damaged ({error}). {REDOWNLOAD_HINT}") from None
