"""Replacing a bundle's folder so that a whole bundle survives a kill at any point.

No portable call swaps two folders. A save writes `new` in a hidden folder beside its target, moves
the target there as `old`, and moves `new` into place. While both are there, `old` is the bundle.
"""

import glob
import os
import shutil
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from guardgen.errors import BundleError


def surviving(folder: Path) -> Path:
    """`folder`, or where its bundle lies if a save was killed between the two moves."""
    if not os.path.lexists(folder.resolve()):
        for work in _work_folders(folder.resolve()):
            if (work / "old").exists() and (work / "new").exists():
                return work / "old"
    return folder


def replace_folder(target: Path, files: Mapping[str, bytes]) -> None:
    work = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.saving")
    new, old = work / "new", work / "old"
    try:
        new.mkdir(parents=True)
        if (current := surviving(target)).exists():  # a private folder stays private
            shutil.copymode(current, new)
        for name, content in files.items():
            with (new / name).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        if target.exists():
            target.rename(old)
        new.rename(target)
        # What killed saves left. Moved whole, so that one still running fails and harms nothing.
        for other in set(_work_folders(target)) - {work}:
            with suppress(OSError):
                other.rename(work / other.name)
    except OSError as error:
        raise BundleError(
            f"Cannot save the bundle in {target}: {error.strerror}. Nothing was replaced. Free "
            "some space, or choose another folder."
        ) from error
    finally:
        if os.path.lexists(old) and not target.exists():
            old.rename(target)
        shutil.rmtree(work, ignore_errors=True)


def _work_folders(target: Path) -> list[Path]:
    return list(target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.saving"))
