"""Divides the nodes that a row program can compute into regions, each of which becomes one node.

Each such node is deferred until just before the first barrier (a MatMul, attention or recurrence) that uses
it. Nodes of equal depth form a region, so no path leaves a region and re-enters it. Views belong to no
region: each region that reads one repeats it.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

import onnx_ir as ir

from ..values import get_operands, is_per_token
from .formulas import SKIP_NORM, has_formula
from .views import get_view_chain, get_view_source, is_view


@dataclass
class Region:
    nodes: list[ir.Node] = field(default_factory=list)  # that have a formula
    outputs: list[ir.Value] = field(default_factory=list)  # of those nodes, or views

    def get_used_values(self) -> list[ir.Value]:
        return [value for node in self.nodes for value in get_operands(node)] + self.outputs


@dataclass(frozen=True)
class _FusionItem:
    """A node to compute, or a view to copy out for a barrier."""

    subject: ir.Node | ir.Value
    depth: int  # the maximum number of barriers on any path from here to an output

    def get_values(self) -> list[ir.Value]:
        if isinstance(self.subject, ir.Value):
            return [self.subject]
        return [*get_operands(self.subject), *self.subject.outputs]


def find_regions(graph: ir.Graph) -> list[Region]:
    regions = [region for items in _group_connected(_schedule(graph)) if (region := _build_region(items))]
    _add_outputs(graph, regions)
    return regions


def _is_barrier(node: ir.Node) -> bool:
    return not is_view(node) and not has_formula(node)


def _schedule(graph: ir.Graph) -> list[_FusionItem]:
    value_depths: dict[ir.Value, int] = defaultdict(int)
    copied: dict[ir.Value, int] = defaultdict(int)
    items = []
    for node in reversed(graph):
        if is_view(node):
            continue
        depth, is_barrier = max(value_depths[value] for value in node.outputs), _is_barrier(node)
        if not is_barrier:
            items.append(_FusionItem(node, depth))
        for value in get_operands(node):
            source = get_view_source(value)
            value_depths[source] = max(value_depths[source], depth + is_barrier)
            if is_barrier and source is not value:
                copied[value] = max(copied[value], depth + 1)
    return items[::-1] + [_FusionItem(value, depth) for value, depth in copied.items()]


def _group_connected(items: list[_FusionItem]) -> Iterable[list[_FusionItem]]:
    """Items of one depth that share a value or a reader. Only those are known to have the same tokens."""
    parents: dict[Hashable, Hashable] = {}

    def find_root(item: Hashable) -> Hashable:
        while item in parents:
            item = parents[item]
        return item

    for item in items:
        rows = [value for value in item.get_values() if is_per_token(value)]
        readers = [reader for value in rows for reader in value.consumers() if _is_barrier(reader)]
        for link in (*map(get_view_source, rows), *readers):
            if (link_root := find_root((item.depth, link))) != (item_root := find_root(item)):
                parents[item_root] = link_root
    groups = defaultdict(list)
    for item in items:
        groups[find_root(item)].append(item)
    return groups.values()


def _build_region(items: list[_FusionItem]) -> Region | None:
    """None where a program would gain nothing."""
    nodes = [item.subject for item in items if isinstance(item.subject, ir.Node)]
    # A Reshape copies nothing where it stands, and would have to in a program that did not compute its input.
    views = [
        view
        for item in items
        if isinstance(view := item.subject, ir.Value)
        and (
            get_view_source(view).producer() in nodes
            or any(node.op_type != "Reshape" for node in get_view_chain(view))
        )
    ]
    has_own_kernel = [node.op_type for node in nodes] == [SKIP_NORM]
    return Region(nodes, views) if views or (nodes and not has_own_kernel) else None


def _add_outputs(graph: ir.Graph, regions: list[Region]) -> None:
    """A value leaves its region if anything outside reads it, or a view of it that was not copied out."""
    region_index = {node: index for index, region in enumerate(regions) for node in region.nodes}
    copied = {view for region in regions for view in region.outputs}
    outside = [node for node in graph if node not in region_index and not is_view(node)]
    reads = [(value, -1) for node in outside for value in get_operands(node) if value not in copied]
    reads += [(value, index) for index, region in enumerate(regions) for value in region.get_used_values()]
    for source, reader in dict.fromkeys((get_view_source(value), reader) for value, reader in reads):
        producer = source.producer()
        if (
            producer in region_index
            and region_index[producer] != reader
            and source not in regions[region_index[producer]].outputs
        ):
            regions[region_index[producer]].outputs.append(source)
