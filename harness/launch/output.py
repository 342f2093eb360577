"""What a rank prints."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from harness.errors import StorageError
from harness.launch.processes import python_command, set_title
from harness.launch.streams import flush_output, make_streams_lossy

_TAIL_BYTES, _TAIL_LINES = 2000, 8
_LONGEST_LINE = 1 << 16


class RankOutput:
    """Keeps a rank's output in its log, after that of earlier attempts, and shows rank 0's."""

    def __init__(self, rank: int, log_dir: Path | None) -> None:
        self._shown = rank == 0
        self._unfinished_line = self._tail = b""
        self._log = None
        try:
            if log_dir:
                log_dir.mkdir(parents=True, exist_ok=True)
                self._log = (log_dir / f"rank-{rank}.log").open("ab", buffering=0)
        except OSError as error:
            raise StorageError(f"Cannot write logs in {log_dir}: {error.strerror}.") from None

    def write(self, data: bytes) -> None:
        self._tail = (self._tail + data)[-_TAIL_BYTES:]
        self.log(data)
        if self._shown:
            # Only whole lines can be printed above a progress bar.
            data = self._unfinished_line + data
            end = len(data) if len(data) > _LONGEST_LINE else data.rfind(b"\n") + 1
            self._unfinished_line = data[end:]
            _show(data[:end])

    def log(self, data: bytes) -> None:
        if self._log:
            with suppress(OSError):  # A full disk is for the checkpoint to report.
                self._log.write(data)

    def tail(self) -> str:
        return "\n".join(self._tail.decode(errors="replace").strip().splitlines()[-_TAIL_LINES:])

    def close(self) -> None:
        if self._unfinished_line:
            _show(self._unfinished_line + b"\n")
        if self._log:
            self._log.close()


@contextmanager
def redirect_output(rank: int, log_dir: Path) -> Iterator[None]:
    """Sends all that this process prints to a `RankOutput`."""
    flush_output()
    with suppress(AttributeError):  # Not every stream is a file.
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    # A process, not a thread, so that a crash loses nothing that was printed before it.
    logger = subprocess.Popen(python_command(_log_stdin, rank, str(log_dir)), stdin=subprocess.PIPE)
    assert logger.stdin is not None
    with logger.stdin:
        for descriptor in originals:
            os.dup2(logger.stdin.fileno(), descriptor)
    try:
        yield
    finally:
        flush_output()
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)
        with suppress(subprocess.TimeoutExpired):  # A loader's worker may still hold the pipe.
            logger.wait(1)


def _log_stdin(rank: int, log_dir: str) -> None:
    set_title(f"logger of rank {rank}")
    make_streams_lossy()
    with closing(RankOutput(rank, Path(log_dir))) as output:
        while data := os.read(0, _LONGEST_LINE):
            output.write(data)


def _show(lines: bytes) -> None:
    if lines:
        with suppress(OSError, ValueError):  # Training outlives a closed pipe; the log has it all.
            sys.stdout.write(lines.decode(errors="replace"))
            sys.stdout.flush()
