"""Takes credentials out of a settings file that an allow-list has chosen. No I/O.

A file in which people keep passwords by design keeps only the keys that are known to be harmless. Any other
file has no use for a credential, and loses each line that looks like one all the same.
"""

import os
import re

_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY")
_WORDS = rb"(?:passw(?:or)?d|passphrase|pwd|secret|token|credential|api.?key|access.?key|private.?key)"
_CREDENTIAL = re.compile(
    rb"(?i)"
    + _WORDS
    + rb"""[\w-]{0,32}["']?(?:\s*(?:[=:]|<-)|\s+value\s*=)|://[^\s/@]{1,512}@|shared-secret"""
)
_ODBC = re.compile(
    rb"(?i)\s*(?:\[[^\]]*\]\s*$|(?:Driver|Driver64|Setup|Setup64|Description|UsageCount|FileUsage|Threading"
    rb"|DontDLClose|Pooling|CPTimeout|CPReuse|Server|Servername|Host|Port|Database|Schema|Encrypt|SSLMode"
    rb"|TDS_Version|Charset|ClientCharset|Timeout|ReadOnly)\s*=[^;]*$)"
)
_RENVIRON = re.compile(
    rb"\s*(?:R_(?:LIBS\w*|PLATFORM|SYSTEM_ABI|PAPERSIZE\w*|\w+CMD|RD4PDF|BROWSER|PDFVIEWER|STRIP_\w+)"
    rb"|EDITOR|PAGER|LN_S|MAKE|SED|TAR)="
)
_KEPT_LINES = {
    "odbc.ini": _ODBC,
    ".odbc.ini": _ODBC,
    "odbcinst.ini": _ODBC,
    "Renviron": _RENVIRON,
    "Renviron.site": _RENVIRON,
}


def screened(path: str, data: bytes) -> bytes | None:
    """What a sandbox may have of this file, if anything."""
    name = os.path.basename(path)
    if _PRIVATE_KEY.search(data):
        return None
    if b"\0" in data:  # Java's list of public authorities is the only binary file that is wanted.
        return data if name == "cacerts" else None
    lines = data.removeprefix(b"\xef\xbb\xbf").splitlines(keepends=True)
    if kept := _KEPT_LINES.get(name):
        lines = list(filter(kept.match, lines))
    return b"".join(line for line in lines if not _CREDENTIAL.search(line))
