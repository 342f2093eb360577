"""What a rank prints."""

import codecs
import sys
from contextlib import suppress
from pathlib import Path

from harness.errors import HarnessError

_TAIL_BYTES, _TAIL_LINES = 2000, 8
_LONGEST_LINE = 1 << 16


def log_path(log_dir: Path, rank: int) -> Path:
    log_dir.mkdir(parents=True, exist_ok=True)
    return log_dir / f"rank-{rank}.log"


class RankOutput:
    """Keeps a rank's output in its log, after that of earlier attempts, and shows rank 0's."""

    def __init__(self, rank: int, log_dir: Path | None) -> None:
        self._shown = rank == 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unfinished_line = ""
        self._tail = b""
        try:
            self._log = log_path(log_dir, rank).open("ab", buffering=0) if log_dir else None
        except OSError as error:
            raise HarnessError(f"Cannot write logs in {log_dir}: {error.strerror}.") from None

    def write(self, data: bytes) -> None:
        self._tail = (self._tail + data)[-_TAIL_BYTES:]
        self.log(data)
        if self._shown:
            # Only whole lines can be printed above a progress bar.
            text = self._unfinished_line + self._decoder.decode(data)
            end = len(text) if len(text) > _LONGEST_LINE else text.rfind("\n") + 1
            self._unfinished_line = text[end:]
            _show(text[:end])

    def log(self, data: bytes) -> None:
        if self._log:
            with suppress(OSError):  # A full disk is for the checkpoint to report.
                self._log.write(data)

    def tail(self) -> str:
        return "\n".join(self._tail.decode(errors="replace").strip().splitlines()[-_TAIL_LINES:])

    def close(self) -> None:
        if self._unfinished_line:
            _show(self._unfinished_line + "\n")
        if self._log:
            self._log.close()


def _show(text: str) -> None:
    if text:
        with suppress(OSError, ValueError):  # Training outlives a closed pipe; the log has it all.
            sys.stdout.write(text)
            sys.stdout.flush()
