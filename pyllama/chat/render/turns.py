"""Merging, splitting and ordering normalized messages into turns that a template accepts."""

from collections.abc import Callable, Iterator
from itertools import groupby

from pyllama.chat.render.capabilities import Capabilities
from pyllama.chat.render.messages import Message


def arrange(
    messages: list[Message],
    can: Capabilities,
    write_calls: Callable[[list[Message]], list[Message]] | None,
) -> list[Message]:
    """`write_calls` turns calls and results into text, if the template is not to write them."""
    messages = [{**m, "role": "system"} if m["role"] == "developer" else m for m in messages]
    whole = write_calls is not None
    messages = [each for turn in _with_results(messages) for each in _calls(*turn, can, whole)]
    if write_calls:
        messages = write_calls(messages)
    return list(_alternating(_with_system_placed(messages, can), can))


def _with_results(messages: list[Message]) -> list[tuple[Message, list[Message]]]:
    turns: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message["role"] == "tool" and turns and "tool_calls" in turns[-1][0]:
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    return turns


def _calls(
    message: Message, results: list[Message], can: Capabilities, whole: bool
) -> Iterator[Message]:
    calls = message.get("tool_calls", [])
    # Most templates write no ids, so only the order says which call a result belongs to.
    places: dict[str, list[int]] = {}
    for place, call in enumerate(calls):
        places.setdefault(call["id"], []).append(place)
    answers: list[list[Message]] = [[] for _ in calls]
    for result in results:
        unanswered = places.get(result["tool_call_id"], [-1])
        answers[unanswered.pop(0) if len(unanswered) > 1 else unanswered[0]].append(result)
    if calls and message["content"] and can.text_beside_calls == "own message" and not whole:
        yield {key: value for key, value in message.items() if key != "tool_calls"}
        message = {"role": "assistant", "content": "", "tool_calls": calls}
    if whole or can.parallel_calls or len(calls) < 2:
        yield message
        yield from (result for answer in answers for result in answer)
        return
    for call, answer in zip(calls, answers, strict=True):
        yield {**message, "tool_calls": [call]}
        yield from answer
        message = {"role": "assistant", "content": ""}


def _with_system_placed(messages: list[Message], can: Capabilities) -> list[Message]:
    if can.system and can.later_system:
        return messages
    leading = next((i for i, m in enumerate(messages) if m["role"] != "system"), len(messages))
    start = leading if can.system else 0
    placed = [_merged(messages[:start])] if start else []
    for from_people, group in groupby(messages[start:], lambda m: m["role"] in ("system", "user")):
        run = list(group)
        if from_people and any(message["role"] == "system" for message in run):
            run = [{**_merged(run), "role": "user"}]
        placed += run
    return placed


def _alternating(messages: list[Message], can: Capabilities) -> Iterator[Message]:
    previous = "system"
    for role, group in groupby(messages, lambda message: message["role"]):
        if role == "assistant" and previous == "system" and not can.assistant_first:
            yield {"role": "user", "content": ""}
        if role == "user" and previous == "tool" and not can.user_after_result:
            yield {"role": "assistant", "content": ""}
        run = list(group)
        yield from run if can.repeats_roles or role not in ("user", "assistant") else [_merged(run)]
        previous = role


def _merged(run: list[Message]) -> Message:
    merged = {key: value for message in run for key, value in message.items()}
    for key in merged.keys() & {"content", "reasoning_content"}:
        merged[key] = "\n\n".join(message[key] for message in run if message.get(key))
    if "name" in merged:
        merged["name"] = ", ".join(dict.fromkeys(str(m["name"]) for m in run if "name" in m))
    if "tool_calls" in merged:
        merged["tool_calls"] = [call for message in run for call in message.get("tool_calls", ())]
    return merged
