"""Comparing token sequences."""


def common_prefix(first: list[int], second: list[int]) -> int:
    """The length of the longest prefix that the two lists share.

    This is a binary search over slices, so that the tokens are compared in C and not in a loop.
    """
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
