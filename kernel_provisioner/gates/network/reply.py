"""What is done to a reply's body on its way to the guest. No I/O."""

import zlib
from collections.abc import Iterator

from .mask import Mask
from .pip_index import Page
from .streams import CHUNK

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class Unreadable(Exception):
    """The reply must be searched, and cannot be."""


class Body:
    """Decompresses, follows links and masks, as far as each is needed. It is false if none is."""

    def __init__(self, mask: Mask | None = None, page: Page | None = None, encoding: bytes = b"") -> None:
        self._steps = [step for step in (page, mask) if step]
        encoding = encoding.strip().lower()
        # We asked for no compression, but a server may send a stored file as it is.
        compressed = bool(self._steps) and encoding not in (b"", b"identity")
        if compressed and encoding not in (b"gzip", b"x-gzip", b"deflate"):
            raise Unreadable("its reply is compressed in a way that cannot be searched for secrets")
        self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB) if compressed else None
        self.resizes = compressed or page is not None

    def __bool__(self) -> bool:
        return bool(self._steps)

    def feed(self, data: bytes) -> Iterator[bytes]:
        for piece in self._inflate(data):
            for step in self._steps:
                piece = step.feed(piece)
            if piece:
                yield piece

    def flush(self) -> bytes:
        if self._inflater and not self._inflater.eof:
            raise Unreadable("its compressed reply is cut short")
        rest = b""
        for step in self._steps:
            rest = step.feed(rest) + step.flush()
        return rest

    def _inflate(self, data: bytes) -> Iterator[bytes]:
        """In bounded pieces, however well the data was compressed."""
        if self._inflater is None:
            yield data
            return
        piece = b""
        while data or (len(piece) == CHUNK and not self._inflater.eof):
            if self._inflater.eof:  # gzip allows several members.
                self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
            try:
                piece = self._inflater.decompress(data, CHUNK)
            except zlib.error:
                raise Unreadable("its compressed reply is damaged") from None
            data = self._inflater.unused_data if self._inflater.eof else self._inflater.unconsumed_tail
            yield piece
