"""What `Session` and `Engine` share. Its public names are exported from `pyllama`.

A request passes through these modules in order:

    request.py      the caller's arguments, checked and tokenized
    generation.py   the sampler and the limits; it drives the rest, one step at a time
    scoring.py      the log-probabilities of the prompt, if they were asked for
    speculation/    guesses at the next tokens
    output.py       sampled tokens to text, up to a stop string (chat_output.py for a chat)
    stream.py       the hand-over from the generating thread to the readers
    completion.py   the readers' side
    result.py       what they get at the end, as made by result_builder.py
"""
