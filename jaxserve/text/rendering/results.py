"""Pairs tools' results with their calls. Templates print no ids, so a model can pair them only by their places."""

import collections
from typing import Any

from jaxserve.text.messages import Message, merged


def with_results_in_calls(messages: list[Message]) -> list[Message]:
    """Moves each result into its call's `results`. One that answers no call stays a message."""
    others: dict[int, Message] = {}  # by their places
    waiting = collections.defaultdict[str | None, list[tuple[int, dict[str, Any]]]](list)  # by id; the next is last
    strays = collections.defaultdict[int, list[Message]](list)  # right after calls, but with no waiting call's id
    answered_at: dict[int, int] = {}
    latest = -1
    for at, message in enumerate(messages):
        if message["role"] == "tool" and (calls := waiting.get(message.get("tool_call_id"))):
            caller, call = calls.pop()
            call["results"].append(message)
            answered_at[caller] = at
        elif message["role"] == "tool" and "tool_calls" in others.get(latest, ()):
            strays[latest].append(message)
        else:
            others[latest := at] = message
            for call in reversed(message.get("tool_calls", ())):
                call["results"] = []
                waiting[call.get("id")].append((at, call))
    for caller, results in strays.items():
        _place(results, others[caller]["tool_calls"])

    # What the assistant adds while its calls run belongs to the same turn, ahead of the results.
    turns, open_until = list[list[Message]](), -1
    for at, message in others.items():
        if message["role"] == "assistant" and at < open_until:
            turns[-1].append(message)
        else:
            turns.append([message])
            open_until = -1
        open_until = max(open_until, answered_at.get(at, -1))
    paired = [merged(turn) for turn in turns]
    for message in paired:
        _tell_apart(message.get("tool_calls", []))
    return paired


def _place(results: list[Message], calls: list[dict[str, Any]]) -> None:
    """A second result follows the first. One with an unknown id takes the next call that has none."""
    by_id = {call["id"]: call for call in calls if "id" in call}
    unanswered = (call for call in calls if not call["results"])
    for result in results:
        call = by_id.get(result.get("tool_call_id")) or next(unanswered, calls[-1])
        call["results"].append(result)


def _tell_apart(calls: list[dict[str, Any]]) -> None:
    """Templates find a result's function by its id, which clients may leave out or repeat."""
    is_ambiguous = len(calls) > 1 and len({call.get("id") for call in calls} - {None}) < len(calls)
    for number, call in enumerate(calls):
        if is_ambiguous:
            call["id"] = f"call{number:05}"
        for result in call["results"]:
            if "id" in call and (is_ambiguous or "tool_call_id" not in result):
                result["tool_call_id"] = call["id"]
