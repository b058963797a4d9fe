"""The trials, by subject. `benchmarks.trial` explains the terms."""

from benchmarks.plan import machine, many_users, one_user, repeats
from benchmarks.trial import Setup, Trial


def trials(setup: Setup) -> list[Trial]:
    subjects = (repeats, machine, many_users, one_user)
    return [trial for subject in subjects for group in subject.GROUPS for trial in group(setup)]
