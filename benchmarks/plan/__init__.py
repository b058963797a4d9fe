"""The trials, by subject. `benchmarks.trial` explains the terms."""

from benchmarks.plan import many_users, one_user
from benchmarks.trial import Setup, Trial


def trials(setup: Setup) -> list[Trial]:
    subjects = (many_users, one_user)
    return [trial for subject in subjects for group in subject.GROUPS for trial in group(setup)]
