"""Rendering a growing chat without running the template's loops over its earlier messages again.

A loop iteration writes the same text whenever everything that it reads is the same. So each outer loop is rewritten to
report what it reads, and its iterations are reused for as long as that is unchanged. Nothing is assumed about the
template: a loop that reads the length of the chat, or the position of the last question, simply runs again in full.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

from jinja2 import Undefined, nodes, pass_environment
from jinja2.visitor import NodeTransformer

from truetune.data.chat.sandbox import Program, parse

# The names of the variables that the rewritten template uses.
_LOOPS = "truetune_loops"
_STATE = "truetune_place"
_MAX_DIFFERING = 4  # Two renderings of one chat differ in their last few messages at most.


class LoopState(NamedTuple):
    """The attributes of Jinja's `loop` that do not depend on how many items follow the next one."""

    index0: int
    index: int  # type: ignore[assignment]
    first: bool
    last: bool
    previtem: Any
    nextitem: Any


@dataclass
class LoopCache:
    """What the first iterations of one loop have read and written."""

    values: list[Any] = field(default_factory=list)  # the variables that they read in full
    lists: list[list[Any]] = field(default_factory=list)  # the lists of which they read single items
    max_indices: list[int] = field(default_factory=list)  # the highest list index read, up to each iteration
    ends: list[int] = field(default_factory=list)  # where each iteration's output ends in `text`
    text: str = ""

    def drop_invalid(self, values: list[Any], lists: list[list[Any]]) -> None:
        """Drop the iterations that would read something different from the new `values` and `lists`."""
        count = 0
        if values == self.values and len(lists) == len(self.lists):
            count = bisect_left(self.max_indices, min(map(_common_length, lists, self.lists)))
        del self.max_indices[count:]
        del self.ends[count:]
        self.text = self.text[: self.ends[-1]] if count else ""
        self.values = values
        self.lists = lists

    def extend(self, texts: list[str], max_indices: list[int]) -> None:
        """Append iterations: the text that each wrote, and the highest index read up to it."""
        self.ends += [len(self.text) + end for end in accumulate(map(len, texts))]
        self.max_indices += max_indices
        self.text += "".join(texts)


class IncrementalProgram:
    """A compiled template whose outer loops reuse the output of an earlier rendering of the same chat."""

    def __init__(self, text: str) -> None:
        tree = parse(text)
        _rewrite(tree.body, _top_level_macros(tree), [])
        self._program = Program(tree)

    def run(self, variables: Mapping[str, Any], pieces: list[str], caches: dict[int, LoopCache]) -> int:
        """Render like `Program.run`, and update `caches`, which has an entry for each loop and starts empty."""
        return self._program.run({**variables, _LOOPS: _Loops(pieces, caches)}, pieces)


class _Loops:
    """The object that the rewritten loops of one rendering call."""

    def __init__(self, pieces: list[str], caches: dict[int, LoopCache]) -> None:
        self._pieces = pieces
        self._caches = caches
        self._values: list[Any] = []
        self._lists: list[list[Any]] = []
        self._max_index = 0
        self._is_reusable = True

    def reads(self, fully_read: int, *values: Any) -> None:
        """Record the variables of the next loop.

        It reads the first `fully_read` in full, and only indexes the others.
        """
        self._values = []
        self._lists = []
        for number, value in enumerate(values):
            if number >= fully_read and isinstance(value, list):
                self._lists.append(value)
                self._values.append(list)
            else:
                self._values.append((type(value), value))

    def iterate(self, loop: int, iterable: Any) -> Iterator[tuple[Any, LoopState]]:
        """Write the cached text of the iterations that are still valid, and yield the item and state of the others."""
        items = list(iterable)
        cache = self._caches.setdefault(loop, LoopCache())
        cache.drop_invalid(self._values, [items, *self._lists])
        self._pieces.append(cache.text)
        self._max_index = cache.max_indices[-1] if cache.max_indices else 0
        self._is_reusable = True
        texts = []
        max_indices = []
        for number in range(len(cache.ends), len(items)):
            start = len(self._pieces)
            state = _loop_state(items, number)
            yield items[number], state
            self._max_index = max(self._max_index, number + 1)
            if self._is_reusable and not state.last:
                texts.append("".join(self._pieces[start:]))
                max_indices.append(self._max_index)
        cache.extend(texts, max_indices)

    @pass_environment
    def item(self, environment: Any, container: Any, key: Any) -> Any:
        """Return `container[key]`, and record how far into a list the iteration has read."""
        if any(container is tracked for tracked in self._lists):
            if type(key) is int and 0 <= key < len(container):
                self._max_index = max(self._max_index, key)
            else:
                self._is_reusable = False
        return environment.getitem(container, key)


def _loop_state(items: list[Any], number: int) -> LoopState:
    is_first = number == 0
    is_last = number == len(items) - 1
    before = Undefined("there is no previous item") if is_first else items[number - 1]
    after = Undefined("there is no next item") if is_last else items[number + 1]
    return LoopState(number, number + 1, is_first, is_last, before, after)


def _common_length(one: list[Any], other: list[Any]) -> int:
    """Return a length up to which both lists are equal, or 0 if they differ before their last few items."""
    shorter = min(len(one), len(other))
    lengths = range(shorter, max(0, shorter - _MAX_DIFFERING), -1)
    return next((length for length in lengths if one[:length] == other[:length]), 0)


def _top_level_macros(tree: nodes.Template) -> dict[str, nodes.Macro]:
    """Return the macros whose names can mean nothing else."""
    names = [macro.name for macro in tree.find_all(nodes.Macro)]
    names += [name.name for name in tree.find_all(nodes.Name) if name.ctx != "load"]
    return {node.name: node for node in tree.body if isinstance(node, nodes.Macro) and names.count(node.name) == 1}


def _rewrite(body: list[nodes.Node], macros: dict[str, nodes.Macro], done: list[nodes.For]) -> None:
    """Rewrite the loops that write straight into the output, and add them to `done`."""
    for position, node in reversed(list(enumerate(body))):
        if isinstance(node, nodes.If):
            for branch in (node.body, node.else_, *(other.body for other in node.elif_)):
                _rewrite(branch, macros, done)
        elif isinstance(node, nodes.For) and _can_be_reused(node):
            body[position : position + 1] = _caching_loop(node, len(done), macros)
            done.append(node)


def _can_be_reused(loop: nodes.For) -> bool:
    """Return whether the loop can be cached: it is a simple one, and uses no more of `loop` than `LoopState` has."""
    if loop.recursive or loop.else_ or loop.find(nodes.Block):
        return False
    uses = [use for node in loop.body for use in _uses_of_loop(node)]
    if loop.test:
        return not uses
    return all(isinstance(use, nodes.Getattr) and use.attr in LoopState._fields for use in uses)


def _uses_of_loop(node: nodes.Node) -> Iterator[nodes.Node]:
    """Yield each `loop.attribute` and each bare `loop` that does not belong to an inner loop."""
    if _is_loop(node.node if isinstance(node, nodes.Getattr) else node):
        yield node
    else:
        for child in node.iter_child_nodes(exclude=("body",) if isinstance(node, nodes.For) else None):
            yield from _uses_of_loop(child)


def _is_loop(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Name) and node.name == "loop"


def _caching_loop(loop: nodes.For, number: int, macros: dict[str, nodes.Macro]) -> list[nodes.Node]:
    """Return the statements that replace a loop: one that reports what it reads, and the loop over `_Loops.iterate`."""
    body: list[nodes.Node] = [nodes.If(loop.test, loop.body, [], [])] if loop.test else loop.body
    reads = _Reads(macros, {name.name for name in nodes.Tuple([loop.target], "store").find_all(nodes.Name)})
    body = [reads.visit(node) for node in body]
    uses = [use for node in body for use in _uses_of_loop(node)]
    for use in uses:
        if isinstance(use, nodes.Getattr):
            use.node = nodes.Name(_STATE, "load")
    names = [
        nodes.Name(name, "load") for name in (*sorted(reads.fully_read), *sorted(reads.indexed - reads.fully_read))
    ]
    # In a scope of their own, the names resolve as they do within the loop.
    report = nodes.Scope([nodes.ExprStmt(_call("reads", nodes.Const(len(reads.fully_read)), *names))])
    target = nodes.Tuple([loop.target, nodes.Name(_STATE, "store")], "store")
    iterator = _call("iterate", nodes.Const(number), loop.iter)
    return [node.set_lineno(loop.lineno) for node in (report, nodes.For(target, iterator, body, [], None, False))]


def _call(method: str, *arguments: nodes.Node) -> nodes.Call:
    return nodes.Call(nodes.Getattr(nodes.Name(_LOOPS, "load"), method, "load"), list(arguments), [], None, None)


class _Reads(NodeTransformer):
    """Finds the variables that a loop's body may read, and routes its lookups in them through `_Loops.item`.

    A namespace, or any other object with a state, is new in each rendering. So it never equals its earlier self.
    """

    def __init__(self, macros: dict[str, nodes.Macro], targets: set[str]) -> None:
        self._macros = macros
        self._loop_names = {"loop", *targets}
        self._followed: set[str] = set()
        self.fully_read: set[str] = set()
        self.indexed: set[str] = set()

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        """Route `variable[key]` through `_Loops.item`, unless it is a slice or the variable belongs to the loop."""
        subject = node.node
        if not isinstance(subject, nodes.Name) or subject.name in self._loop_names or isinstance(node.arg, nodes.Slice):
            return self.generic_visit(node)
        self.indexed.add(subject.name)
        return _call("item", subject, self.visit(node.arg))

    def visit_Name(self, node: nodes.Name | nodes.NSRef) -> nodes.Node:
        """Record a variable that is read in full."""
        if node.name not in self._loop_names:
            self._read(node.name)
        return node

    visit_NSRef = visit_Name

    def _read(self, name: str) -> None:
        """Record a variable, or for a macro every variable that the macro reads."""
        if name not in self._macros:
            self.fully_read |= {name} - {"loop"}
        elif name not in self._followed:
            self._followed.add(name)
            for inner in self._macros[name].find_all((nodes.Name, nodes.NSRef)):
                assert isinstance(inner, nodes.Name | nodes.NSRef)
                self._read(inner.name)
