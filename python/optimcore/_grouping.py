"""Which group each parameter of a tree is in."""

from typing import NamedTuple

from . import _core
from ._group import Group


class Grouping(NamedTuple):
    #: For each group, the groups around it from the outermost in, and then itself.
    lineages: list[list[Group]]
    #: For each leaf, its innermost group's position.
    membership: list[int]


def grouping_of(tree: _core.Tree) -> Grouping:
    lineages: list[list[Group]] = []
    leaves = tree.leaves()
    membership = [-1] * len(leaves)
    around: list[tuple[Group, int]] = []
    for group, begin, end in tree.wrapped():
        around = [(outer, stop) for outer, stop in around if stop > begin]
        around.append((group, end))
        membership[begin:end] = [len(lineages)] * (end - begin)
        lineages.append([outer for outer, _ in around])
    loose = [leaf for leaf, group in zip(leaves, membership, strict=True) if group < 0]
    if loose:
        # Parameters outside any group form the first one.
        lineages.insert(0, [Group(loose)])
        membership = [group + 1 for group in membership]
    return Grouping(lineages, membership)
