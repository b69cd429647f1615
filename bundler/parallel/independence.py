"""Shows that no iteration of a loop can see what another has done.

Each may only add to accumulators, which nothing else in the loop touches, and change what it has
made itself. The additions are replayed in order, so they need not commute.
"""

from __future__ import annotations

import libcst as cst
import libcst.matchers as m

from bundle_runner.wrappers.loop_rewriting import ADDING
from bundler.parallel.tree import FunctionTree, root_of, statements_of
from bundler.parallel.unset_reads import UnsetReads, accumulator_names, assigned_value

_MUTATORS = {*ADDING, "pop", "popitem", "popleft", "setdefault", "remove", "discard", "clear"}
_MUTATORS |= {"insert", "sort", "reverse", "appendleft", "send", "write", "read", "readline"}
_CONSUMERS = ("sum", "list", "tuple", "set", "dict", "sorted", "max", "min", "Counter")
_LITERALS = (cst.BaseNumber, cst.BaseString, cst.List, cst.Tuple, cst.Set, cst.Dict, cst.ListComp)
_COMPUTED = (cst.SetComp, cst.DictComp, cst.BinaryOperation, cst.UnaryOperation, cst.Comparison)
_ITERATOR = m.GeneratorExp() | m.Call(
    m.OneOf(*map(m.Name, ("iter", "map", "zip", "filter", "enumerate", "open", "count", "cycle")))
    | m.Attribute(m.Name("itertools"))
)
_LOGGING = m.Name("print") | m.Attribute(attr=m.OneOf(*map(m.Name, ("debug", "info", "warning"))))
_REFUSED_ANYWHERE = {
    "it is a generator or a coroutine": m.Yield() | m.Await() | m.Asynchronous(),
    "it sets a global or a nonlocal variable": m.Global() | m.Nonlocal(),
    "it reads its variables by their names": m.Call(
        func=m.Name("locals") | m.Name("eval") | m.Name("exec") | m.Name("super")
    ),
    "it uses a class's private name": m.Name(m.MatchRegex(r"__(?!.*__$).*")),
}
_REFUSED_IN_LOOP = {
    "an iteration may return": m.Return(),
    "an iteration defines a function or a class": m.FunctionDef() | m.ClassDef(),
    "an iteration deletes something": m.Del(),
    "`:=`, `match` and `except*` are not followed": m.NamedExpr() | m.Match() | m.TryStar(),
}


class IndependenceCheck:
    """Finds a loop's accumulators, or raises `NotSplittable`."""

    def __init__(self, tree: FunctionTree, place: int, loop: cst.CSTNode) -> None:
        self._tree, self._loop = tree, loop
        self._before, self._after = tree.statements[:place], tree.statements[place + 1 :]
        self._body = loop.body if isinstance(loop, cst.For) else loop
        self._bases: set[cst.Name] = set()  # Where an addition names its accumulator.

    def accumulators(self) -> tuple[str, ...]:
        tree, loop = self._tree, self._loop
        for where, faults in ((tree.definition, _REFUSED_ANYWHERE), (self._body, _REFUSED_IN_LOOP)):
            for reason, pattern in faults.items():
                if found := m.findall(where, pattern):
                    raise tree.refuse(found[0], reason)
        if isinstance(loop, cst.For):
            return self._of_statement(loop)
        self._check_closures(loop)
        if isinstance(loop, cst.GeneratorExp) and not self._is_consumed(loop):
            raise tree.refuse(loop, "the generator may not be read to its end")
        self._check_changes(set())
        self._check_outer_variables(set())
        return ()

    def _of_statement(self, loop: cst.For) -> tuple[str, ...]:
        tree = self._tree
        if m.findall(loop.target, m.Attribute() | m.Subscript()):
            raise tree.refuse(loop.target, "the loop's target is part of another object")
        for node in m.findall(loop.body, m.Break()):
            if self._enclosing(node, (cst.For, cst.While)) is loop:
                raise tree.refuse(node, "an iteration may end the loop")
        targets = {name.value for name in tree.stores(loop.target)}
        candidates = m.findall(loop.body, m.Expr() | m.Assign() | m.AugAssign())
        additions = list(filter(None, map(accumulator_names, candidates)))
        named = {name for bases in additions for name in bases}
        own = targets | {name.value for name in tree.stores(loop.body) if name not in named}
        for bases in additions:
            if bases[0].value not in own:
                self._bases.update(bases)
        for base in self._bases:
            self._check_accumulator(base, loop)
        self._check_iteration_variables(own, targets, loop)
        self._check_closures(loop.body)
        self._check_outer_variables(own)
        self._check_changes({name for name in own - targets if self._is_made_in(loop.body, name)})
        return tuple(sorted({base.value for base in self._bases}))

    def _check_accumulator(self, base: cst.Name, loop: cst.For) -> None:
        tree, name = self._tree, base.value
        if not tree.is_own(name) or name in tree.parameters:
            raise tree.refuse(base, f"`{name}` is changed, and was not made in this function")
        holder, guard = tree.parents[base], self._enclosing(base, (cst.Try, cst.With))
        cannot_fail = m.matches(holder, m.Attribute(attr=m.Name("append")))
        is_swallowed = isinstance(guard, cst.With) and m.findall(guard, m.Name("suppress"))
        if not cannot_fail and (is_swallowed or self._enclosing(base, (cst.Try,))):
            raise tree.refuse(base, f"`{name}` is changed where an error would be caught")
        for other in tree.names(loop.body):
            if other.value == name and other not in self._bases:
                raise tree.refuse(other, f"`{name}` is read while other iterations change it")
        for statement in (*self._before, loop.iter):
            is_set = any(stored.value == name for stored in tree.stores(statement))
            shared = [
                n for n in tree.reads(statement) if n.value == name and not self._stays_private(n)
            ]
            if shared or (is_set and not self._is_made_in(statement, name)):
                raise tree.refuse(
                    shared[0] if shared else statement, f"`{name}` may have another name too"
                )

    def _check_iteration_variables(self, own: set[str], targets: set[str], loop: cst.For) -> None:
        tree = self._tree
        inside, outside = UnsetReads(tree, own), UnsetReads(tree, own)
        inside.through(statements_of(loop.body), targets)
        if inside.found:
            name = inside.found[0]
            raise tree.refuse(
                name, f"`{name.value}` carries a value from one iteration to the next"
            )
        outside.through(
            [*(statements_of(loop.orelse.body) if loop.orelse else ()), *self._after], set()
        )
        if outside.found:
            name = outside.found[0]
            raise tree.refuse(
                name, f"`{name.value}` is read after the loop, as the last iteration left it"
            )
        for statement in (*self._before, loop.iter):
            for closure in m.findall(statement, m.FunctionDef() | m.Lambda() | m.GeneratorExp()):
                if shared := [name for name in tree.reads(closure) if name.value in own]:
                    raise tree.refuse(shared[0], f"`{shared[0].value}` is shared with a closure")

    def _check_outer_variables(self, own: set[str]) -> None:
        """Refuses a variable from before the loop that a call may change or exhaust."""
        tree = self._tree
        given = {
            name.value: statement.value
            for statement in self._before
            if isinstance(statement, cst.Assign)
            for name in tree.stores(statement)
        }
        read_later = {name.value for statement in self._after for name in tree.reads(statement)}
        head = self._loop.for_in.iter if hasattr(self._loop, "for_in") else None
        for name in set(tree.reads(self._body)).difference(tree.reads(head) if head else ()):
            if name.value in own or name in self._bases:
                continue
            if name.value in given and m.matches(given[name.value], _ITERATOR):
                raise tree.refuse(name, f"`{name.value}` is used up as the loop goes")
            holder = tree.parents[name]
            call = tree.parents[holder] if isinstance(holder, cst.Arg) else holder
            if not isinstance(call, cst.Call) or not isinstance(tree.parents[call], cst.Expr):
                continue
            is_harmless = root_of(call.func) in self._bases or (
                m.matches(call.func, _LOGGING) and not getattr(holder, "keyword", None)
            )
            is_method = call is holder and isinstance(given.get(name.value), cst.Attribute)
            if is_method or (call is not holder and name.value in read_later and not is_harmless):
                raise tree.refuse(name, f"`{name.value}` may be changed by the call that it is in")

    def _check_closures(self, body: cst.CSTNode) -> None:
        """A lambda that is kept would see the loop's variables as the last iteration left them."""
        for node in m.findall(body, m.Lambda() | m.GeneratorExp()):
            holder = self._tree.parents[node]
            call = self._tree.parents[holder]
            is_kept = m.matches(
                call, m.Call(func=m.Attribute(attr=m.Name("append") | m.Name("add")))
            )
            if node is not self._loop and (not isinstance(holder, cst.Arg) or is_kept):
                raise self._tree.refuse(node, "a lambda or a generator may outlive its iteration")

    def _check_changes(self, made: set[str]) -> None:
        for node in m.findall(self._body, m.Call() | m.AugAssign() | m.Attribute() | m.Subscript()):
            changed = self._changed_by(node)
            root = root_of(changed) if changed else None
            if changed is None or root in self._bases or self._is_new(changed):
                continue
            if not (isinstance(changed, cst.Name) and changed.value in made):
                name = f"`{root.value}`" if root else "an object"
                reason = f"{name} is changed, and may be shared between iterations"
                raise self._tree.refuse(changed, reason)

    def _changed_by(self, node: cst.CSTNode) -> cst.CSTNode | None:
        tree = self._tree
        if isinstance(node, cst.AugAssign):
            return node.target if isinstance(node.target, cst.Name) else None
        if isinstance(node, (cst.Attribute, cst.Subscript)):
            return node.value if tree.is_store(node) else None
        call = cst.ensure_type(node, cst.Call)
        if not isinstance(call.func, cst.Attribute):
            is_change = call.args and m.matches(call.func, m.Name("next") | m.Name("setattr"))
            return call.args[0].value if is_change else None
        root = root_of(call.func)
        # A call whose value is discarded is made for its side effects.
        is_change = isinstance(tree.parents[call], cst.Expr) or call.func.attr.value in _MUTATORS
        return call.func.value if is_change and not (root and tree.is_library(root.value)) else None

    def _is_made_in(self, where: cst.CSTNode, name: str) -> bool:
        """Whether each value that it is given there is a new object."""
        for stored in (stored for stored in self._tree.stores(where) if stored.value == name):
            holder = self._tree.parents[stored]
            statement = (
                holder
                if isinstance(holder, (cst.AnnAssign, cst.AugAssign))
                else self._tree.parents[holder]
            )
            if isinstance(holder, cst.AugAssign):
                continue
            value = assigned_value(stored, holder, statement, self._tree)
            if value is None or not self._is_new(value):
                return False
        return True

    def _is_new(self, value: cst.CSTNode) -> bool:
        if isinstance(value, cst.Call) and isinstance(value.func, cst.Attribute):
            root, method = root_of(value.func), value.func.attr.value
            is_library = bool(root and self._tree.is_library(root.value))
            return is_library or method in ("copy", "clone") or self._is_new(value.func.value)
        is_constant = m.matches(value, m.Name("None") | m.Name("True") | m.Name("False"))
        return is_constant or isinstance(value, (*_LITERALS, *_COMPUTED, cst.Call))

    def _stays_private(self, name: cst.Name) -> bool:
        holder = self._tree.parents[name]
        outer = self._tree.parents[holder]
        if (
            self._enclosing(name, (cst.Lambda, cst.GeneratorExp))
            or self._enclosing(name, (cst.FunctionDef,)) is not self._tree.definition
        ):
            return False
        is_filled = isinstance(holder, cst.Subscript) and self._tree.is_store(holder)
        is_added = (
            isinstance(holder, cst.Attribute)
            and holder.attr.value in ADDING
            and isinstance(outer, cst.Call)
        )
        return is_filled or is_added or m.matches(outer, m.Call(func=m.Name("len")))

    def _is_consumed(self, generator: cst.GeneratorExp) -> bool:
        call = self._tree.parents[self._tree.parents[generator]]
        names = m.OneOf(*map(m.Name, _CONSUMERS))
        return m.matches(
            call, m.Call(func=names | m.Attribute(attr=names | m.Name("join") | m.Name("fsum")))
        )

    def _enclosing(self, node: cst.CSTNode, kinds: tuple[type, ...]) -> cst.CSTNode | None:
        while node in self._tree.parents:
            inner, node = node, self._tree.parents[node]
            is_loops_else = isinstance(inner, cst.Else) and isinstance(node, (cst.For, cst.While))
            if isinstance(node, kinds) and not is_loops_else:
                return node
        return None
