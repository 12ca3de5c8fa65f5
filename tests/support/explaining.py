"""Says why a condition is false, much as pytest does for an `assert`."""

import ast
import inspect
import linecache
import os
import textwrap


class Explanation:
    """Call `evaluate` to run the condition once more and note its parts, then raise `failure`."""

    def __init__(self, condition):
        self._condition = condition
        self._parts = {}
        self._node = _definition(condition) if inspect.isfunction(condition) else None

    def evaluate(self):
        variables = inspect.getclosurevars(self._condition).nonlocals
        defaults = {
            name: each.default for name, each in inspect.signature(self._condition).parameters.items()
        }
        scope = self._condition.__globals__ | variables | defaults | {"_note": self._note}
        source = ast.unparse(_NoteOperands().visit(_definition(self._condition)))
        if isinstance(self._node, ast.Lambda):
            return eval(source, scope)()
        exec(source, scope)
        return scope[self._node.name]()

    def failure(self, timeout, last_value):
        lines = [f"Waited {timeout} s for {self._subject()}", f"Its last value was {_show(last_value)}."]
        lines += [f"    where {source} = {value}" for source, value in self._parts.items() if source != value]
        return AssertionError("\n".join(lines))

    def _subject(self):
        if self._node is None:
            return repr(self._condition)
        place = f"{os.path.relpath(self._condition.__code__.co_filename)}:{self._node.lineno}"
        return f"this condition, at {place}:\n{textwrap.indent(ast.unparse(self._node), '    ')}"

    def _note(self, source, value):
        if not inspect.isgenerator(value):
            self._parts[source] = _show(value)
        return value


class _NoteOperands(ast.NodeTransformer):
    """Passes what is compared, joined, negated or counted through `_note`."""

    def visit_Compare(self, node):
        node.left, *node.comparators = map(self._noted, [node.left, *node.comparators])
        return node

    def visit_BoolOp(self, node):
        node.values = list(map(self._noted, node.values))
        return node

    def visit_UnaryOp(self, node):
        node.operand = self._noted(node.operand)
        return node

    def visit_Call(self, node):
        if ast.unparse(node.func) in ("len", "all", "any", "sum"):
            node.args = list(map(self._noted, node.args))
            return node
        return self.generic_visit(node)

    def _noted(self, node):
        source = ast.Constant(ast.unparse(node))
        return ast.Call(ast.Name("_note"), [source, self.visit(node)], [])


def _definition(function):
    """The function's syntax tree, or None. Of two lambdas on a line, it is the one that holds its code."""
    code = function.__code__
    spans = [
        (line, column) for line, _, column, end in code.co_positions() if column is not None and end != column
    ]
    found = [
        node
        for node in ast.walk(ast.parse("".join(linecache.getlines(code.co_filename))))
        if isinstance(node, ast.Lambda | ast.FunctionDef | ast.AsyncFunctionDef)
        and node.lineno == code.co_firstlineno
    ]
    first = min(spans, default=(code.co_firstlineno + 1, 0))
    starts_before = [node for node in found if (node.lineno, node.col_offset) <= first]
    return max(starts_before, key=lambda node: node.col_offset, default=None)


def _show(value, limit=2000):
    text = repr(value)
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"
