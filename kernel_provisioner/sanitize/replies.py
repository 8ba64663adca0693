"""Replies. A reply is always passed on in some form, because a client is waiting for it."""

from collections import deque
from typing import Any

from . import debugger, shapes
from .bundles import Bundles
from .message import Report
from .outputs import COUNT, clean_error
from .shapes import Shape, as_dict, as_list, flag, integer, list_of, number, optional, pick, text
from .widgets import TARGET, Widgets

_MAX_COMPLETIONS_ASKED = 16  # Requests that may be awaiting their replies.

_status = shapes.one_of("ok", "error", "aborted", "abort", "complete", "incomplete", "invalid", "unknown")
_version = shapes.matching(r"\d[\w.+-]*")


def _history_entry(entry: Any) -> bool:
    if not (isinstance(entry, list) and len(entry) == 3 and integer(entry[0]) and integer(entry[1])):
        return False
    return text(entry[2]) or list_of(optional(text))(entry[2])


def _one_line(value: Any) -> bool:
    return isinstance(value, str) and "\n" not in value and "\r" not in value


_FIELDS: dict[str, dict[str, Shape]] = {
    "execute_reply": COUNT,
    "inspect_reply": {"found": flag},
    "complete_reply": {},
    "comm_info_reply": {},
    "history_reply": {"history": list_of(_history_entry)},
    "is_complete_reply": {"indent": shapes.matching(r"[ \t]*")},
    "kernel_info_reply": {
        "protocol_version": _version,
        "implementation": shapes.word,
        "implementation_version": _version,
        "banner": text,
        "debugger": flag,
        "supported_features": list_of(shapes.matching(r"[\w -]+")),
    },
    "shutdown_reply": {"restart": flag},
    "interrupt_reply": {},
    "create_subshell_reply": {"subshell_id": shapes.identifier},
    "delete_subshell_reply": {},
    "list_subshell_reply": {"subshell_id": list_of(shapes.identifier)},
    "usage_reply": {
        "hostname": shapes.identifier,
        **dict.fromkeys(("pid", "kernel_cpu", "kernel_memory", "host_cpu_percent", "cpu_count"), number),
        "host_virtual_memory": lambda value: isinstance(value, dict) and all(map(number, value.values())),
    },
}
_COMPLETION = {
    "start": integer,
    "end": integer,
    "text": _one_line,
    "type": shapes.matching(r"[\w -]*|<unknown>"),
    "signature": text,
}
# This is saved in the notebook, and nbconvert takes a class to import and a file extension from it.
_LANGUAGE = {
    "name": "python",
    "mimetype": "text/x-python",
    "pygments_lexer": "ipython3",
    "nbconvert_exporter": "python",
    "file_extension": ".py",
}


class Replies:
    def __init__(self, bundles: Bundles, widgets: Widgets) -> None:
        self._bundles = bundles
        self._widgets = widgets
        self._lines: deque[tuple[int, int]] = deque(maxlen=_MAX_COMPLETIONS_ASKED)

    def expect_completion(self, request: dict[str, Any]) -> None:
        """Note the cursor's line. Clients apply a lone completion at once, so it must stay in that line."""
        code, cursor = request.get("code"), request.get("cursor_pos")
        if isinstance(code, str):
            cursor = cursor if isinstance(cursor, int) and integer(cursor) else len(code)
            end = code.find("\n", cursor)
            self._lines.append((code.rfind("\n", 0, cursor) + 1, len(code) if end < 0 else end))

    def clean(self, msg_type: str, content: dict[str, Any], report: Report) -> dict[str, Any]:
        if msg_type == "debug_reply":
            return debugger.clean_reply(content, self._bundles, report)
        if msg_type not in _FIELDS:
            report.withhold("message")
            return {"status": "error", **clean_error({"evalue": report.withheld[-1].note})}
        status = content["status"] if _status(content.get("status")) else "error"
        clean = {"status": status, **pick(content, _FIELDS[msg_type])}
        if status == "error":
            clean.update(clean_error(content))
        match msg_type:
            case "execute_reply":
                clean["payload"] = self._payloads(as_list(content.get("payload")), report)
                expressions = as_dict(content.get("user_expressions")).items()
                clean["user_expressions"] = {name: self._value(value, report) for name, value in expressions}
            case "inspect_reply":
                clean.update(self._bundles.clean(content, report))
            case "complete_reply":
                clean.update(self._completions(content, report))
            case "comm_info_reply":
                comms = filter(self._widgets.knows, as_dict(content.get("comms")))
                clean["comms"] = {comm_id: {"target_name": TARGET} for comm_id in comms}
            case "kernel_info_reply":
                version = pick(content.get("language_info"), {"version": _version})
                mode = {"name": "ipython", "version": 3}
                clean["language_info"] = {**_LANGUAGE, **version, "codemirror_mode": mode}
                clean["help_links"] = []  # JupyterLab would put them in its Help menu, to open in a frame.
        return clean

    def _payloads(self, payloads: list[Any], report: Report) -> list[dict[str, Any]]:
        clean: list[dict[str, Any]] = []
        for payload in payloads:
            source = as_dict(payload).get("source")
            if source == "page":
                data = self._bundles.clean(payload, report)["data"]
                clean.append({"source": source, "data": data, **pick(payload, {"start": integer})})
            elif source == "ask_exit":
                clean.append({"source": source, **pick(payload, {"keepkernel": flag})})
            elif source != "set_next_input":  # That one becomes an output: see cell_text.
                report.withhold("message")
        return clean

    def _value(self, value: Any, report: Report) -> dict[str, Any]:
        if as_dict(value).get("status") == "ok":
            return {"status": "ok", **self._bundles.clean(value, report)}
        return {"status": "error", **clean_error(as_dict(value))}

    def _completions(self, content: dict[str, Any], report: Report) -> dict[str, Any]:
        start, end = content.get("cursor_start"), content.get("cursor_end")
        matches = as_list(content.get("matches"))
        if not (
            isinstance(start, int)
            and isinstance(end, int)
            and any(first <= start <= end <= last for first, last in self._lines.copy())
            and all(map(_one_line, matches))
        ):
            if matches:
                report.withhold("cell rewrite")
            return {"matches": [], "cursor_start": 0, "cursor_end": 0, "metadata": {}}
        types = as_list(as_dict(content.get("metadata")).get("_jupyter_types_experimental"))
        # prompt_toolkit takes each completion's own range from here.
        details = [{**pick(entry, _COMPLETION), "start": start, "end": end} for entry in types]
        metadata = {"_jupyter_types_experimental": details} if details else {}
        return {"matches": matches, "cursor_start": start, "cursor_end": end, "metadata": metadata}
