"""The scripted model that the tests of protocols and SDKs share, and what it says."""

from tests.scripted_model import reply, write_scripted_model

NOTE = 'High tide is at six.\nBring a "coat" 🌊, and a second pair of boots.'
THOUGHT = "The table will know."
ANSWER = "It is at six o'clock."
PARAMETERS = {
    "type": "object",
    "properties": {"port": {"type": "string"}, "note": {"type": "string"}},
    "required": ["port", "note"],
    "additionalProperties": False,
}
ARGUMENTS = {"port": "Brest", "note": NOTE}
SCHEMA = {
    "type": "object",
    "properties": {"hour": {"type": "integer"}, "place": {"type": "string"}},
    "required": ["hour", "place"],
    "additionalProperties": False,
}
VALUE = {"hour": 6, "place": "Brest"}
JSON_ANSWER = '{"hour": 6, "place": "Brest"}'


def write_tide_model(path):
    """With tools it calls "tide", and then answers. Without any, it answers in JSON."""
    return write_scripted_model(
        path,
        reply("I will look.", ("tide", ARGUMENTS), reasoning=THOUGHT),
        reply(ANSWER, reasoning="Now I know."),
        without_tools=reply(JSON_ANSWER),
    )
