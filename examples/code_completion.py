"""Suggestions as an editor asks for them: `python code_completion.py MODEL.gguf`.

One session serves every keystroke, so only what follows the first change is decoded again.
"""

import asyncio
import sys

from pyllama import Model, Session

MAX_TOKENS = 32


class Suggester:
    def __init__(self, model, session):
        self._model, self._session = model, session
        self._latest = None
        self._turn = asyncio.Lock()

    def suggest(self, before, after):
        """A task for the rest of the line at the cursor. It cancels the one before it."""
        if self._latest:
            self._latest.cancel()
        self._latest = asyncio.create_task(self._suggest(before, after))
        return self._latest

    async def _suggest(self, before, after):
        async with self._turn:  # wait until the cancelled task has let go of the session
            prompt = self._prompt(before, after)
            if not prompt:
                return "", 0, 0
            reused = await self._session.set_context_async(prompt)
            result = await self._session.complete(MAX_TOKENS, stop="\n")
            return result.text, reused, len(prompt)

    def _prompt(self, before, after):
        marks = self._model.special_tokens
        can_infill = None not in (marks.fim_pre, marks.fim_suf, marks.fim_mid)
        above, below = before.splitlines(keepends=True), after.splitlines(keepends=True)[:20]
        while True:
            before, after = "".join(above), "".join(below)
            if can_infill:
                prompt = self._model.infill_prompt(before, after)
            else:
                prompt = self._model.prompt_tokens(before)
            if len(prompt) + MAX_TOKENS <= self._session.n_ctx:
                return prompt
            if len(above) <= 1 and not below:
                return []  # the cursor's line alone is too long
            # Drop whole lines, so that the prompt starts the same after the next keystroke.
            above, below = above[len(above) // 2 :], below[: len(below) // 2]


async def type_into_a_file(suggester):
    before = "def fibonacci(n):\n    if n < 2:\n        return n\n    "
    after = "\n\n\nprint(fibonacci(10))\n"
    for burst in ("return", " fibonacci", "(n - 1)"):
        for key in burst:
            before += key
            suggestion = suggester.suggest(before, after)
            await asyncio.sleep(0)  # the editor's loop turns between keys
        text, reused, total = await suggestion  # the typist pauses
        print(f"{before.splitlines()[-1]}|{text}    ({reused} of {total} tokens reused)")


if __name__ == "__main__":
    with Model(sys.argv[1]) as model, Session(model, n_ctx=2048) as session:
        asyncio.run(type_into_a_file(Suggester(model, session)))
