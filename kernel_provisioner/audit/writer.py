"""Writing a log, and taking it over from a writer that died."""

import ctypes
import errno
import fcntl
import os
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from ..system.linux import libc
from ..system.locks import try_ofd_lock
from ..system.paths import private_directory
from . import record
from .keys import SigningKey
from .record import MAX_LINE, AuditError
from .seal import SEAL_SIZE, Seal
from .store import log_path, read_seal, seal_path

#: Kept free, below the size limit and on the disk, for the few records that say why a sandbox ended.
CLOSING_ROOM = 16 << 10
#: Disk space is reserved this far ahead, so that few records need a system call to reserve it.
_RESERVE_STEP = 128 << 10
#: At a restart, the last warden may still be closing the log.
_LOCK_WAIT = 10.0
#: The most of a torn line that is kept. Escaped, it must still fit in a record.
_MAX_TORN = MAX_LINE // 8
_FALLOC_FL_KEEP_SIZE = 1


class _Busy(AuditError):
    """The log has a writer."""


class AuditLog:
    """The writer of one kernel's log. Get one from ``open``, and use it from one thread."""

    when_full = "Or raise `audit_max_size`."  # The remedy in the error for a full log.

    def __init__(self, state: Path, kernel_id: str, max_size: int | None, wait: float, lost: str) -> None:
        self.path = log_path(state, kernel_id)
        self._id = kernel_id
        self._max_size: int | None = None
        self._refusal = ""
        self._reserved = 0
        self._sealed: Seal | None = None
        try:
            with ExitStack() as files:
                self._key = SigningKey.load_or_create(state)
                self._secret = self._key.tag_secret(kernel_id)
                self._fd = _open_locked(self.path, wait)
                files.callback(os.close, self._fd)
                files.callback(self._remove_if_unused)
                seal = self._trusted_seal()
                self._records, self._head, self._size = seal.records, seal.head, seal.size
                self._last_cell = seal.cells
                torn = self._adopt_tail()
                self._seal_fd = _open(seal_path(self.path))
                files.callback(os.close, self._seal_fd)
                if torn or not seal.closed or self._records > seal.records:
                    self._record_loss(lost, torn)
                fcntl.fcntl(self._fd, fcntl.F_SETFL, os.O_APPEND)
                self._write_seal(closed=False)
                files.pop_all()
        except OSError as error:
            raise self._unwritable(error) from error
        self._max_size = max_size

    @classmethod
    def open(cls, state: Path, kernel_id: str, *, max_size: int | None) -> Self:
        """Create or continue a kernel's log. Raises AuditError if it no longer ends where it was sealed."""
        return cls(state, kernel_id, max_size, _LOCK_WAIT, "lost")

    @property
    def last_cell(self) -> int:
        """The highest cell number in the log, or 0."""
        return self._last_cell

    @property
    def records(self) -> int:
        """The number of the last record."""
        return self._records

    @property
    def head(self) -> str:
        """The hash of the last record."""
        return self._head

    def append(
        self,
        type: str,
        fields: Mapping[str, Any],
        *,
        cell: int | None,
        source: str = "host",
        closing: bool = False,
    ) -> None:
        """Add a record, or raise AuditError.

        After one failure, only ``closing`` records are accepted, so that a log never has a gap in it.
        """
        if self._fd < 0:
            raise AuditError(f"The audit log {self.path} is closed.")
        if self._refusal and not closing:
            raise AuditError(self._refusal)
        try:
            line, digest = self._line(type, fields, cell, source)
            self._make_room(len(line), closing)
            self._write(line)
        except (OSError, AuditError) as error:
            self._refusal = str(self._unwritable(error) if isinstance(error, OSError) else error)
            raise AuditError(self._refusal) from error
        self._advance(line, digest, cell)

    def seal(self) -> None:
        """Sign the head. Raises AuditError if something else has changed the length or place of the log."""
        if self._fd < 0 or (self._sealed and self._sealed.records == self._records):
            return
        try:
            self._write_seal(closed=False)
            in_place = _names(self.path, self._fd) and _names(seal_path(self.path), self._seal_fd)
            if not in_place or os.fstat(self._fd).st_size != self._size:
                raise AuditError(
                    f"Another program changed or removed the audit log {self.path} while it was being "
                    "written. Start a new kernel."
                )
        except OSError as error:
            raise self._unwritable(error) from error

    def close(self) -> None:
        """Flush the log to the disk, seal it as complete and release its lock. It is safe to call twice."""
        if self._fd < 0:
            return
        try:
            if os.fstat(self._fd).st_size == self._size:
                os.ftruncate(self._fd, self._size)  # This frees the space that was reserved ahead.
            # After a power cut, a closed seal must not vouch for records that never reached the disk.
            os.fdatasync(self._fd)
            self._write_seal(closed=True)
        except OSError as error:
            raise self._unwritable(error) from error
        finally:
            os.close(self._seal_fd)
            os.close(self._fd)
            self._fd = -1

    def _line(self, type: str, fields: Mapping[str, Any], cell: int | None, source: str) -> tuple[bytes, str]:
        if type not in record.TYPES or source not in record.SOURCES:
            raise AuditError(f"The audit log has no records of type {type!r} and source {source!r}.")
        try:
            body = record.body(self._records + 1, type, cell, source, fields, self._head)
        except (TypeError, ValueError, RecursionError) as error:
            raise AuditError(f"A {type} record cannot be written to the audit log: {error}") from error
        line, digest = record.finish(body, b"tag", record.tag(self._secret, body))
        if len(line) > MAX_LINE:
            raise AuditError(f"A {type} record is larger than the {MAX_LINE >> 20} MiB that the log takes.")
        return line, digest

    def _make_room(self, length: int, closing: bool) -> None:
        end = self._size + length
        limit = self._max_size
        if limit is not None and end + (0 if closing else min(CLOSING_ROOM, limit // 2)) > limit:
            raise AuditError(
                f"The audit log reached its size limit of {limit:,} bytes. Start a new kernel, which gets "
                f"a new log. {self.when_full}"
            )
        if end + (0 if closing else CLOSING_ROOM) > self._reserved:
            ahead = 0 if closing else _RESERVE_STEP
            _reserve_space(self._fd, self._size, length + ahead)
            self._reserved = end + ahead

    def _write(self, line: bytes) -> None:
        written = 0
        try:
            while written < len(line):
                written += os.write(self._fd, line[written:])
        except OSError:
            if written:
                os.ftruncate(self._fd, self._size)
            raise

    def _advance(self, line: bytes, digest: str, cell: int | None) -> None:
        self._records += 1
        self._head = digest
        self._size += len(line)
        if cell and cell > self._last_cell:
            self._last_cell = cell

    def _write_seal(self, closed: bool) -> None:
        seal = Seal(self._id, self._records, self._head, self._size, self._last_cell, closed)
        if os.pwrite(self._seal_fd, seal.signed(self._key).ljust(SEAL_SIZE), 0) != SEAL_SIZE:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._sealed = seal

    def _remove_if_unused(self) -> None:
        """Remove an empty log after a failed start, as on a full disk. It would look like a wiped log."""
        if not os.fstat(self._fd).st_size and not read_seal(self.path):
            seal_path(self.path).unlink(missing_ok=True)
            self.path.unlink()

    def _trusted_seal(self) -> Seal:
        """Return the log's seal, after checking that the log has the sealed head at the sealed offset.

        Earlier records need not be read. An edit there breaks the chain that leads to this head, and no
        appended record can repair that.
        """
        line = read_seal(self.path)
        if not line and not os.fstat(self._fd).st_size:
            return Seal(self._id, closed=True)
        seal = Seal.checked(line, self._key.public)
        if seal is None or seal.id != self._id:
            raise self._tampered()
        ending = record.ending(seal.head)
        if seal.records and os.pread(self._fd, len(ending), seal.size - len(ending)) != ending:
            raise self._tampered()
        return seal

    def _adopt_tail(self) -> bytes:
        """Verify and continue from the records after the last seal. Returns the torn last line, if any."""
        with open(self._fd, "rb", closefd=False) as file:
            file.seek(self._size)
            while (line := file.readline(MAX_LINE)).endswith(b"\n"):
                found = record.parse(line) if record.is_tagged(self._secret, line) else None
                if found is None or found["prev"] != self._head:
                    raise self._tampered()
                self._advance(line, found["hash"], found["cell"])
        if record.is_forged_ending(self._secret, line):
            raise self._tampered()
        return line

    def _record_loss(self, reason: str, torn: bytes) -> None:
        fields: dict[str, Any] = {
            "event": "end",
            "reason": reason,
            "detail": "The warden ended without closing the log.",
            "recovered": True,
        }
        if torn:
            fields |= {"torn": torn[:_MAX_TORN].decode("latin-1"), "torn_bytes": len(torn)}
        line, digest = self._line("sandbox", fields, None, "host")
        # The torn line is overwritten by the record that quotes it, so it is never missing from the disk.
        _reserve_space(self._fd, self._size, len(line))
        os.lseek(self._fd, self._size, os.SEEK_SET)
        self._write(line)
        self._advance(line, digest, None)
        os.ftruncate(self._fd, self._size)

    def _tampered(self) -> AuditError:
        return AuditError(
            f"The audit log {self.path} does not match its seal, so it is kept as it is and not continued. "
            f"`jupyter sandbox audit verify {self._id}` says where. Start a new kernel, which gets a new log."
        )

    def _unwritable(self, error: OSError) -> AuditError:
        return AuditError(
            f"The audit log {self.path} cannot be written: {error.strerror or error}. No sandbox runs "
            "without one: check that folder's free space and permissions."
        )


def close_abandoned(state: Path, kernel_id: str, reason: str) -> bool:
    """End and seal the log of a warden that died. Returns False if it is missing, closed or live."""
    seal = Seal.unchecked(read_seal(log_path(state, kernel_id)))
    if seal is None or seal.closed:
        return False
    try:
        AuditLog(state, kernel_id, None, 0, reason).close()
    except _Busy:
        return False
    return True


def _open(path: Path) -> int:
    """Open a log or a seal. A new file can be read by whoever can read its folder.

    The machine's service relies on this to let a user read their own logs.
    """
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600 | path.parent.stat().st_mode & 0o044)


def _open_locked(path: Path, wait: float) -> int:
    private_directory(path.parent)
    deadline = time.monotonic() + wait
    while True:
        with ExitStack() as opened:
            fd = _open(path)
            opened.callback(os.close, fd)
            # The log may have expired between the open and the lock.
            if try_ofd_lock(fd) and _names(path, fd):
                opened.pop_all()
                return fd
        if time.monotonic() >= deadline:
            raise _Busy(
                f"A sandbox with the kernel id {path.stem} is still running. "
                f"End it with `jupyter sandbox kill {path.stem}`."
            )
        time.sleep(0.002)


def _names(path: Path, fd: int) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(path.stat(), os.fstat(fd))
    return False


def _reserve_space(fd: int, offset: int, length: int) -> None:
    """Reserve blocks past the end of a file, where its file system can."""
    if libc.fallocate(fd, _FALLOC_FL_KEEP_SIZE, ctypes.c_int64(offset), ctypes.c_int64(length)):
        code = ctypes.get_errno()
        if code in (errno.ENOSPC, errno.EDQUOT):
            raise OSError(code, os.strerror(code))
