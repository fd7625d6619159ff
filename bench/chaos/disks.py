"""Disks that can be filled: each is a tmpfs, mounted where only the run's own processes see it."""

import asyncio
import errno
import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

from bench.chaos.namespaces import call
from bench.rig import BenchError

SIZE = 1024**3
"""At most. It takes only the memory that its files do."""
LAST_ROOM = 2 * 1024**2
BLOCK = 4096


class Disk:
    def __init__(self, cleanup: ExitStack, folder: Path) -> None:
        self.folder = folder
        folder.mkdir()
        call("mount", "-t", "tmpfs", "-o", f"size={SIZE},mode=700", "tmpfs", folder)
        cleanup.callback(subprocess.run, ["umount", "--lazy", folder], capture_output=True)

    async def keep_full(self) -> None:
        """Until it is cancelled. The disk shrinks, and a file takes what is left and whatever is freed."""
        self._resize(shutil.disk_usage(self.folder).used + LAST_ROOM)
        filler = self.folder / "filler"
        try:
            with filler.open("wb", buffering=0) as file:
                while True:
                    try:
                        file.write(bytes(64 * BLOCK))
                    except OSError as error:
                        if error.errno != errno.ENOSPC:
                            raise
                        await asyncio.sleep(0.02)
                    if file.tell() > SIZE // 4:
                        raise BenchError(f"{self.folder} does not fill")
        finally:
            filler.unlink()
            self._resize(SIZE)

    def _resize(self, size: int) -> None:
        call("mount", "-o", f"remount,size={size}", self.folder)


def unreserve(file: Path) -> None:
    """Take back the room that a file has reserved past its data, which a copy-on-write disk never grants."""
    with file.open("rb") as opened:
        end, size = os.lseek(opened.fileno(), 0, os.SEEK_HOLE), os.fstat(opened.fileno()).st_size
    if end < size:
        call("fallocate", "--punch-hole", f"--offset={end}", f"--length={size - end}", file)
