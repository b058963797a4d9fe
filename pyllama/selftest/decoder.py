"""A context and a sampler, with a record of what they should hold."""

from random import Random

from pyllama import Abort, AbortedError, Batch, Context, Model, Sampler, ThreadBound
from pyllama.selftest.base import refused, some_tokens
from pyllama.selftest.oracle import (
    check_close,
    check_greedy,
    check_logits,
    expect,
    hidden_states,
)

_SEQUENCES = 2
_LONGEST = 7


class Decoder(ThreadBound):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.ctx = self.adopt(Context(model, n_ctx=256, n_seq_max=_SEQUENCES, n_threads=1))
        self.sampler = self.adopt(Sampler(model))
        self.expected_owner: object = None  # stands for the thread that should own it
        self.cycle: Decoder | None = None
        self._sequences: list[list[int]] = [[] for _ in range(_SEQUENCES)]

    def decode(self, random: Random) -> None:
        batch, seq = self._extended(random)
        self.ctx.decode(batch)
        check_logits(self.ctx.logits(), self._sequences[seq])

    def sample(self, random: Random) -> None:
        batch, seq = self._extended(random)
        if random.random() < 0.5:
            [token] = self.ctx.step(batch, self.sampler)
        else:
            self.ctx.decode(batch)
            token = self.sampler.sample(self.ctx)
        check_greedy(self._sequences[seq], [token])

    def look_inside(self, random: Random) -> None:
        tokens = some_tokens(random, _LONGEST)
        check_close(self.ctx.hidden_states(tokens), hidden_states(tokens)[:-1], "the hidden states")
        batch, seq = self._extended(random)
        with self.ctx.watch("l_out-0") as tensors:
            self.ctx.decode(batch)
        expected = hidden_states(self._sequences[seq])[1, -len(batch) :]
        check_close(tensors["l_out-0"], expected, "the watched rows")

    def fork_with_embeddings(self, random: Random) -> None:
        """Continue one sequence with embeddings, and the other from a copy of it."""
        source, target = random.sample(range(_SEQUENCES), 2)
        memory, held, tokens = self.ctx.memory, self._sequences[source], some_tokens(random, 3)
        batch = Batch(len(tokens))
        batch.add_embeddings(hidden_states(tokens)[0], source)
        self.ctx.decode(batch)
        memory.copy(source, target)
        check_logits(self.ctx.logits(), held + tokens)
        for seq in source, target:
            memory.remove(seq, len(held))
        self._sequences[target] = held.copy()
        self.check()

    def abort(self, random: Random) -> None:
        batch, abort = Batch(4), Abort()
        batch.add(some_tokens(random, 4), seq=random.randrange(_SEQUENCES))
        abort.set()
        refused(lambda: self.ctx.decode(batch, abort), "an aborted decode", AbortedError)
        self.check()

    def edit(self, random: Random) -> None:
        memory, held = self.ctx.memory, self._sequences
        source, target = random.sample(range(_SEQUENCES), 2)
        match random.randrange(3):
            case 0:
                start, stop = sorted(random.choices(range(len(held[target]) + 1), k=2))
                memory.remove(target, start, stop)
                del held[target][start:stop]
            case 1:
                memory.copy(source, target)
                held[target] = held[source].copy()
            case 2:
                memory.restore(memory.save(source), target)
                held[target] = held[source].copy()
        self.check()

    def check(self) -> None:
        for seq, tokens in enumerate(self._sequences):
            expect(self.ctx.memory.tokens(seq), tokens, f"sequence {seq}")

    def _extended(self, random: Random) -> tuple[Batch, int]:
        """A batch that adds tokens to a random sequence, and that sequence. Updates the record."""
        seq, tokens = random.randrange(_SEQUENCES), some_tokens(random, 3)
        if len(self._sequences[seq]) > _LONGEST:
            keep = random.randrange(4)
            self.ctx.memory.remove(seq, keep)
            del self._sequences[seq][keep:]
        batch = Batch(len(tokens))
        batch.add(tokens, seq=seq)
        self._sequences[seq] += tokens
        return batch, seq
