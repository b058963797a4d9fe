"""Comparing token sequences."""


def common_prefix(first: list[int], second: list[int]) -> int:
    """How many tokens the two start with alike. Bisects, so that lists are compared in C."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
