"""The output filter: it rebuilds the guest's messages so that they cannot act in the browser.

A *bundle* is one output in several MIME types. *Markup* is HTML or SVG. What the filter takes out is
*withheld*, and each message's *report* says what that was. A *frame* is where scripts run in the
``interactive`` mode: it has no origin and no network. A *chart* is a specification that the extension draws.

Invariants, except with ``outputs = "unfiltered"``:

- Every message is rebuilt from an allow-list, down to its last field. Nothing is patched in place.
- Markup and CSS are written out afresh from tokens, so a browser never parses the guest's own bytes.
- The result is safe without help from the client, in a trusted or untrusted notebook, live or saved.
- No content makes the filter raise. Its time is linear in the message, and its state is bounded.

nh3, tinycss2 and markdown_it are imported on first use. Together they take about 25 ms and 3 MiB to load, and
many sandboxes never show markup.
"""

from .filter import OutputFilter
from .frames import guest_environment
from .links import Place
from .message import Filtered, GuestMessage, Withheld
from .unfiltered import CAVEAT

__all__ = ["CAVEAT", "Filtered", "GuestMessage", "OutputFilter", "Place", "Withheld", "guest_environment"]
