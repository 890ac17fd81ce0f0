"""Renders a growing chat without running the template's loops over its earlier messages again.

A pass through a loop writes the same text whenever everything that it reads is the same. So each outer loop is
rewritten to report what it reads, and its passes are reused for as long as that is unchanged. Nothing is assumed about
the template: a loop that reads the length of the chat, or the place of the last question, simply runs again in full.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

from jinja2 import Undefined, nodes, pass_environment
from jinja2.visitor import NodeTransformer

from truetune.data.chat.sandbox import Program, parse

_LOOPS, _PLACE = "truetune_loops", "truetune_place"
_SEARCHED = 4  # Two renderings of one chat differ in their last few messages at most.


class Place(NamedTuple):
    """The attributes of Jinja's `loop` that do not depend on how many items follow the next one."""

    index0: int
    index: int  # type: ignore[assignment]
    first: bool
    last: bool
    previtem: Any
    nextitem: Any


@dataclass
class Passes:
    """What the first passes through one loop have read and written."""

    values: list[Any] = field(default_factory=list)  # which they read whole
    lists: list[list[Any]] = field(default_factory=list)  # of which they read single items
    reaches: list[int] = field(default_factory=list)  # the highest index read, up to each pass
    ends: list[int] = field(default_factory=list)  # of each pass in the text
    text: str = ""

    def keep_valid(self, values: list[Any], lists: list[list[Any]]) -> None:
        """Forget the passes that would now read something else."""
        count = 0
        if values == self.values and len(lists) == len(self.lists):
            count = bisect_left(self.reaches, min(map(_common_length, lists, self.lists)))
        del self.reaches[count:], self.ends[count:]
        self.text = self.text[: self.ends[-1]] if count else ""
        self.values, self.lists = values, lists

    def extend(self, texts: list[str], reaches: list[int]) -> None:
        self.ends += [len(self.text) + end for end in accumulate(map(len, texts))]
        self.reaches += reaches
        self.text += "".join(texts)


class IncrementalProgram:
    def __init__(self, text: str) -> None:
        tree = parse(text)
        _rewrite(tree.body, _top_level_macros(tree), [])
        self._program = Program(tree)

    def run(self, variables: Mapping[str, Any], pieces: list[str], earlier: dict[int, Passes]) -> int:
        """Work like `Program.run`. `earlier` is empty for a new chat, and is brought up to date."""
        return self._program.run({**variables, _LOOPS: _Loops(pieces, earlier)}, pieces)


class _Loops:
    """The object that the rewritten loops of one rendering call."""

    def __init__(self, pieces: list[str], earlier: dict[int, Passes]) -> None:
        self._pieces, self._earlier = pieces, earlier
        self._values: list[Any] = []
        self._lists: list[list[Any]] = []
        self._reach = 0
        self._is_reusable = True

    def reads(self, whole: int, *values: Any) -> None:
        """Take the variables of the next loop. It only indexes those after the first `whole`."""
        self._values, self._lists = [], []
        for number, value in enumerate(values):
            if number >= whole and isinstance(value, list):
                self._lists.append(value)
                self._values.append(list)
            else:
                self._values.append((type(value), value))

    def passes(self, loop: int, iterable: Any) -> Iterator[tuple[Any, Place]]:
        """Write the text of the passes that are still valid, and yield the item of each of the others."""
        items = list(iterable)
        known = self._earlier.setdefault(loop, Passes())
        known.keep_valid(self._values, [items, *self._lists])
        self._pieces.append(known.text)
        self._reach = known.reaches[-1] if known.reaches else 0
        self._is_reusable = True
        texts, reaches = [], []
        for number in range(len(known.ends), len(items)):
            start, place = len(self._pieces), _place(items, number)
            yield items[number], place
            self._reach = max(self._reach, number + 1)
            if self._is_reusable and not place.last:
                texts.append("".join(self._pieces[start:]))
                reaches.append(self._reach)
        known.extend(texts, reaches)

    @pass_environment
    def item(self, environment: Any, container: Any, key: Any) -> Any:
        """Return `container[key]`, and note how far into a list the pass has read."""
        if any(container is own for own in self._lists):
            if type(key) is int and 0 <= key < len(container):
                self._reach = max(self._reach, key)
            else:
                self._is_reusable = False
        return environment.getitem(container, key)


def _place(items: list[Any], number: int) -> Place:
    is_first, is_last = number == 0, number == len(items) - 1
    before = Undefined("there is no previous item") if is_first else items[number - 1]
    after = Undefined("there is no next item") if is_last else items[number + 1]
    return Place(number, number + 1, is_first, is_last, before, after)


def _common_length(one: list[Any], other: list[Any]) -> int:
    """Return a length up to which both lists are equal."""
    shorter = min(len(one), len(other))
    lengths = range(shorter, max(0, shorter - _SEARCHED), -1)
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
            body[position : position + 1] = _reusing(node, len(done), macros)
            done.append(node)


def _can_be_reused(loop: nodes.For) -> bool:
    if loop.recursive or loop.else_ or loop.find(nodes.Block):
        return False
    uses = [use for node in loop.body for use in _uses_of_loop(node)]
    if loop.test:
        return not uses
    return all(isinstance(use, nodes.Getattr) and use.attr in Place._fields for use in uses)


def _uses_of_loop(node: nodes.Node) -> Iterator[nodes.Node]:
    """Yield each `loop.attribute` and each bare `loop` that does not belong to an inner loop."""
    if _is_loop(node.node if isinstance(node, nodes.Getattr) else node):
        yield node
    else:
        for child in node.iter_child_nodes(exclude=("body",) if isinstance(node, nodes.For) else None):
            yield from _uses_of_loop(child)


def _is_loop(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Name) and node.name == "loop"


def _reusing(loop: nodes.For, number: int, macros: dict[str, nodes.Macro]) -> list[nodes.Node]:
    """Return the statements that take the place of a loop."""
    body: list[nodes.Node] = [nodes.If(loop.test, loop.body, [], [])] if loop.test else loop.body
    reads = _Reads(macros, {name.name for name in nodes.Tuple([loop.target], "store").find_all(nodes.Name)})
    body = [reads.visit(node) for node in body]
    for use in [use for node in body for use in _uses_of_loop(node)]:
        if isinstance(use, nodes.Getattr):
            use.node = nodes.Name(_PLACE, "load")
    names = [nodes.Name(name, "load") for name in (*sorted(reads.whole), *sorted(reads.indexed - reads.whole))]
    # In a scope of their own, the names resolve as they do within the loop.
    report = nodes.Scope([nodes.ExprStmt(_call("reads", nodes.Const(len(reads.whole)), *names))])
    target = nodes.Tuple([loop.target, nodes.Name(_PLACE, "store")], "store")
    passes = _call("passes", nodes.Const(number), loop.iter)
    return [node.set_lineno(loop.lineno) for node in (report, nodes.For(target, passes, body, [], None, False))]


def _call(method: str, *arguments: nodes.Node) -> nodes.Call:
    return nodes.Call(nodes.Getattr(nodes.Name(_LOOPS, "load"), method, "load"), list(arguments), [], None, None)


class _Reads(NodeTransformer):
    """Finds the variables that a loop's body may read, and routes its lookups in them through `_Loops.item`.

    A namespace, or any other object with a state, is new in each rendering. So it never equals its earlier self.
    """

    def __init__(self, macros: dict[str, nodes.Macro], targets: set[str]) -> None:
        self._macros, self._own = macros, {"loop", *targets}
        self._followed: set[str] = set()
        self.whole: set[str] = set()
        self.indexed: set[str] = set()

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        subject = node.node
        if not isinstance(subject, nodes.Name) or subject.name in self._own or isinstance(node.arg, nodes.Slice):
            return self.generic_visit(node)
        self.indexed.add(subject.name)
        return _call("item", subject, self.visit(node.arg))

    def visit_Name(self, node: nodes.Name | nodes.NSRef) -> nodes.Node:
        if node.name not in self._own:
            self._read(node.name)
        return node

    visit_NSRef = visit_Name

    def _read(self, name: str) -> None:
        if name not in self._macros:
            self.whole |= {name} - {"loop"}
        elif name not in self._followed:
            self._followed.add(name)
            for inner in self._macros[name].find_all((nodes.Name, nodes.NSRef)):
                assert isinstance(inner, nodes.Name | nodes.NSRef)
                self._read(inner.name)
