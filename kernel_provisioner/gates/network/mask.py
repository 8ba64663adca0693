"""Replaces secret bytes in a stream by others of the same length, so lengths and offsets stay true."""

import base64
import json
import re
from collections.abc import Callable, Mapping
from urllib.parse import quote_from_bytes, quote_plus

_MIN_ENCODED = 8  # A shorter encoding would match by chance, and corrupt innocent data.
_LEAD = 4  # Bytes of a secret that holding back may give away.
_CONTROL = re.compile(rb"[\x00-\x1f]")  # No secret has one, so a finished line is never held back.


def spellings(secret: bytes, stand_in: bytes) -> dict[bytes, bytes]:
    """The usual ways in which a server repeats ``secret``, each with what replaces it."""
    in_json = json.dumps(secret.decode(errors="replace"))[1:-1].encode()
    escaped = in_json, in_json.replace(b"/", b"\\/"), quote_plus(secret).encode()
    found = {each: stand_in.ljust(len(each), b"x")[: len(each)] for each in escaped}
    quoted = quote_from_bytes(secret).encode()
    found[quoted] = stand_in.ljust(len(quoted), b"x")
    encoders: tuple[Callable[[bytes], bytes], ...] = base64.b64encode, base64.urlsafe_b64encode
    for encode in encoders:
        for lead in range(3):
            # The characters that depend on the secret alone, wherever it lies in the encoded text.
            own = slice((lead * 4 + 2) // 3, (lead + len(secret)) * 4 // 3)
            found[encode(bytes(lead) + secret)[own]] = encode(bytes(lead) + stand_in)[own]
    return {**{old: new for old, new in found.items() if len(old) >= _MIN_ENCODED}, secret: stand_in}


class Mask:
    def __init__(self, replacements: Mapping[bytes, bytes]) -> None:
        self._replacements = sorted(replacements.items(), key=lambda pair: -len(pair[0]))
        self._held = b""
        self._released = 0  # Of the held bytes.

    def __bool__(self) -> bool:
        return bool(self._replacements)

    def whole(self, data: bytes) -> bytes:
        for old, new in self._replacements:
            data = data.replace(old, new)
        return data

    def feed(self, data: bytes) -> bytes:
        """Holds back only an ending that could be the start of a secret, so that events are not delayed."""
        data = self._held + data
        cut = min((_start_of_part(data, old) for old, _ in self._replacements), default=len(data))
        masked = self.whole(data)
        # Held bytes are kept unmasked, as they may turn out to begin a longer secret. But the cut must not
        # fall inside one that is complete.
        if cut < len(data) and self.whole(data[:cut]) + self.whole(data[cut:]) != masked:
            data = masked
            cut = min(_start_of_part(data, old) for old, _ in self._replacements)
        self._held = data[cut:]
        released, self._released = self._released, max(0, self._released - cut)
        return masked[released:cut]

    def release(self) -> bytes:
        """Give up a held ending that is short enough to be chance. The rest of a secret is still masked."""
        if len(self._held) >= _LEAD:
            return b""
        released, self._released = self._released, len(self._held)
        return self._held[released:]

    def flush(self) -> bytes:
        held, self._held = self._held, b""
        return self.whole(held)[self._released :]


def _start_of_part(data: bytes, secret: bytes) -> int:
    """Where an unfinished ``secret`` may begin, judged by its first bytes alone.

    The guest sees what is held back. If that depended on the whole secret, it could have a server send its
    own guesses, and learn the secret byte by byte.
    """
    lead = secret[: min(_LEAD, len(secret) // 2)]
    at = data.find(lead[0], max(0, len(data) - len(secret) + 1))
    while at >= 0 and (not lead.startswith(data[at : at + len(lead)]) or _CONTROL.search(data, at)):
        at = data.find(lead[0], at + 1)
    return len(data) if at < 0 else at
