"""Construction of sqlglot expressions over a row's arrays of numbers.

A model is one scalar expression in which each step is bound to a variable. It therefore needs no
intermediate columns, whose number engines limit and whose expressions optimisers duplicate.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import count
from typing import Any

import numpy as np
import sqlglot
from sqlglot import exp

from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.core.numerics.quantization import GRID_LIMIT, GRID_STEP
from ensemble_lib.reporting.export.dialects import Dialect

Sql = exp.Expr
Operand = Sql | str | int | float | None
"""A Python value stands for its literal; a float is a double."""

_UNSAFE_CHARACTER = re.compile(r"([\x00-\x1f\x7f]|\$(?=\{))")
"""Control characters, and the start of ${…}, which Spark substitutes even in a literal."""
_MAX_FRACTION_BITS = 32
_ROUNDING_OFFSET = 1.5 * 2.0**52


class QuerySizeError(Exception):
    """The query exceeds its dialect's `max_characters`."""


class SqlBuilder:
    """Builds the expressions of one query. Only a variable can be reused at no cost."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self._variable_numbers = count(1)
        self._constant_count = 0
        self._scopes: list[dict[str, Sql]] = []

    def fill_template(self, template: str, /, **arguments: Operand | Sequence[Operand]) -> Sql:
        """Parse `template`, and substitute the `arguments` for their names; a list is spliced."""
        root = exp.Paren(this=_parse_template(template, self.dialect.name).copy())
        for name in list(root.find_all(exp.Identifier)):
            if name.name not in arguments:
                continue
            node = name.parent if isinstance(name.parent, exp.Column) else name
            argument = arguments[name.name]
            if isinstance(argument, list | tuple):
                node.replace([self.to_node(item) for item in argument])
                continue
            value = self.to_node(argument)
            is_operand = isinstance(node.parent, exp.Binary | exp.Predicate | exp.Neg | exp.Not)
            is_operation = isinstance(value, exp.Binary | exp.Predicate | exp.Not)
            node.replace(exp.Paren(this=value) if is_operand and is_operation else value)
        return root.this.pop()

    def to_node(self, value: Any) -> Sql:
        """Return an `Operand` as a node that has no parent yet."""
        if isinstance(value, Sql):
            return value.copy() if value.parent or isinstance(value, exp.Identifier) else value
        if value is None:
            return exp.Null()
        if isinstance(value, str):
            return self._build_string(value)
        text = str(value) if isinstance(value, int | np.integer) else _format_double(value)
        literal = exp.Literal(this=text, is_string=False)
        return exp.Paren(this=literal) if value < 0 else literal

    def _build_string(self, text: str) -> Sql:
        if "\0" in text and self.dialect.name == "postgres":  # no value there can equal it
            return exp.Null()
        parts = [
            self.fill_template("CHR(code)", code=ord(part))
            if index % 2
            else exp.Literal.string(part)
            for index, part in enumerate(_UNSAFE_CHARACTER.split(text))
            if part or not text
        ]
        return self.join_operands("head || tail", parts)

    def join_operands(self, template: str, operands: Sequence[Operand]) -> Sql:
        """Join `operands` as `head` and `tail` in a balanced tree, which stays shallow."""
        if len(operands) == 1:
            return self.to_node(operands[0])
        middle = len(operands) // 2
        head, tail = (
            self.join_operands(template, x) for x in (operands[:middle], operands[middle:])
        )
        return self.fill_template(template, head=head, tail=tail)

    def add_terms(self, terms: Sequence[Operand]) -> Sql:
        return self.join_operands("head + tail", terms or [0.0])

    def build_case(
        self,
        branches: Iterable[tuple[Operand, Operand]],
        default: Operand = None,
        subject: Sql | None = None,
    ) -> Sql:
        """Return a CASE of (condition, result) pairs or, with a `subject`, of (value, result)."""
        ifs = [exp.If(this=self.to_node(when), true=self.to_node(then)) for when, then in branches]
        if not ifs:
            return self.to_node(default)
        otherwise = None if default is None else self.to_node(default)
        return exp.Case(this=subject and self.to_node(subject), ifs=ifs, default=otherwise)

    def define_variable(self, name: str, value: Sql) -> Sql:
        """Return a variable of the innermost scope, which evaluates `value` once."""
        if isinstance(value, exp.Identifier):
            return value
        variable = self._create_variable(name)
        self._scopes[-1][variable.name] = self.to_node(value)
        return variable

    def build_scope(self, build_body: Callable[..., Sql], *arguments: Any) -> Sql:
        """Return `build_body(*arguments)` with its variables, as one expression.

        In a branch of a CASE, they are evaluated only if that branch is taken.
        """
        self._scopes.append({})
        body = self.to_node(build_body(*arguments))
        definitions = self._scopes.pop()
        if self.dialect.bind_value is None:
            return self._chain_definitions(definitions, body) if definitions else body
        for name, value in reversed(definitions.items()):
            item = exp.to_identifier(name)
            body = self.fill_template(self.dialect.bind_value, value=value, item=item, body=body)
        return body

    def _chain_definitions(self, definitions: dict[str, Sql], body: Sql) -> Sql:
        """Pass the variables as a struct through a chain of lambdas, one for each dependency level.

        The time that DuckDB takes to bind a lambda doubles with each lambda that encloses it.
        """
        levels: dict[str, int] = {}
        last_levels: dict[str, float] = {}
        for name, value in [*definitions.items(), ("", body)]:
            used = {node.name for node in value.find_all(exp.Identifier)} & levels.keys()
            levels[name] = max((levels[each] + 1 for each in used), default=0) if name else 1 << 30
            last_levels |= {each: max(levels[name], last_levels.get(each, 0)) for each in used}

        def build_struct(level: int) -> Sql:
            fields = {
                name: value if levels[name] == level else exp.to_identifier(name)
                for name, value in definitions.items()
                if levels[name] <= level < last_levels.get(name, 0)
            }
            return exp.Struct(
                expressions=[
                    exp.PropertyEQ(this=exp.to_identifier(name), expression=value)
                    for name, value in fields.items()
                ]
            )

        def read_fields(root: Sql, state: Sql) -> Sql:
            root = exp.Paren(this=root)
            for node in list(root.find_all(exp.Identifier)):
                is_label = node.arg_key == "this" and isinstance(node.parent, exp.PropertyEQ)
                if node.name in definitions and not (is_label or node.quoted):
                    node.replace(exp.Dot(this=state.copy(), expression=node.copy()))
            return root.this.pop()

        states = self.build_array([build_struct(0)])
        level_count = max(levels[name] for name in last_levels) + 1
        for step in [*map(build_struct, range(1, level_count)), body]:
            state = self._create_variable("s")
            arguments = {"items": states, "item": state, "body": read_fields(step, state)}
            states = self.fill_template(self.dialect.map_values, **arguments)
        return self.get_item(states, 1)

    def map_items(
        self, items: Sql, build_body: Callable[[Sql, Sql], Sql], is_text: bool = False
    ) -> Sql:
        """Return the array of `build_body(item, position)`; `is_text` if `items` are strings."""
        dialect = self.dialect
        if dialect.map_items is not None:
            return self._fill_loop(dialect.map_items, items, build_body)
        template = (is_text and dialect.get_text_item) or dialect.get_item
        array = self.define_variable("items", items)
        return self.map_range(
            self.count_items(array),
            lambda i: build_body(self.fill_template(template, items=array, idx=i), i),
        )

    def sum_mapped(self, items: Sql, build_body: Callable[[Sql, Sql], Sql]) -> Sql:
        """Return the sum of `build_body(item, position)` over `items`."""
        if self.dialect.sum_mapped is None:
            return self.sum_items(self.map_items(items, build_body))
        return self._fill_loop(self.dialect.sum_mapped, items, build_body)

    def _fill_loop(self, template: str, items: Sql, build_body: Callable[[Sql, Sql], Sql]) -> Sql:
        item, index = self._create_variable("x"), self._create_variable("i")
        position = index if self.dialect.first_index else self.fill_template("i + 1", i=index)
        body = self.build_scope(build_body, item, position)
        return self.fill_template(template, items=items, item=item, idx=index, body=body)

    def map_range(self, high: Operand, build_body: Callable[[Sql], Sql], low: Operand = 1) -> Sql:
        """Return the array of `build_body(i)` for i from `low` to `high`; it must not be empty."""
        item = self._create_variable("i")
        body = self.build_scope(build_body, item)
        return self.fill_template(self.dialect.map_range, low=low, high=high, item=item, body=body)

    def filter_range(self, high: Operand, build_test: Callable[[Sql], Sql]) -> Sql:
        """Return the integers i from 1 to `high` for which `build_test(i)` is true."""
        item = self._create_variable("i")
        body = self.build_scope(build_test, item)
        return self.fill_template(self.dialect.filter_range, high=high, item=item, body=body)

    def _create_variable(self, name: str) -> Sql:
        return exp.to_identifier(f"{name}_{next(self._variable_numbers)}")

    def build_array(self, items: Iterable[Operand]) -> Sql:
        return exp.Array(expressions=[self.to_node(item) for item in items])

    def concatenate_arrays(self, arrays: Sequence[Sql]) -> Sql:
        return self.join_operands(self.dialect.concatenate, arrays)

    def get_item(self, items: Sql, position: Operand) -> Sql:
        return self.fill_template(self.dialect.get_item, items=items, idx=position)

    def find_item(self, items: Sql, value: Sql) -> Sql:
        """Return the position of the first `value` in `items`."""
        return self.fill_template(self.dialect.find_item, items=items, value=value)

    def count_items(self, items: Sql) -> Sql:
        return self.fill_template(self.dialect.count_items, items=items)

    def sum_items(self, items: Sql) -> Sql:
        return self.fill_template(self.dialect.sum_items, items=items)

    def find_min(self, items: Sql) -> Sql:
        return self.fill_template(self.dialect.min_item, items=items)

    def find_max(self, items: Sql) -> Sql:
        """Return the largest item that is not NULL."""
        return self.fill_template(self.dialect.max_item, items=items)

    def sort_items(self, items: Sql) -> Sql:
        return self.fill_template(self.dialect.sort_items, items=items)

    def find_argmin(self, items: Sql) -> Sql:
        costs = self.define_variable("costs", items)
        return self.find_item(costs, self.find_min(costs))

    def find_argmax(self, items: Sql) -> Sql:
        scores = self.define_variable("scores", items)
        return self.find_item(scores, self.find_max(scores))

    def look_up_item(self, values: Floats | Ints, position: Operand) -> Sql:
        """Return the constant `values` at `position`, without rounding.

        Multiples of a power of two are written as integers, which halves their length.
        """
        dialect, step = self.dialect, 1.0
        self._constant_count += len(values)
        if 2 * self._constant_count > dialect.max_characters:  # saves formatting a huge model
            raise QuerySizeError
        if values.dtype.kind in "iu":
            template, texts = dialect.integer_constant, list(map(str, values.tolist()))
        elif (values == values[0]).all():
            return self.to_node(float(values[0]))
        else:
            step = _find_grid_step(values.astype(float))
            template = dialect.float_constant
            texts = [repr(x).removesuffix(".0") for x in (values / step + 0.0).tolist()]
        brackets = dialect.constant_brackets
        content = exp.Literal.string(brackets[0] + ",".join(texts) + brackets[1])
        item = self.get_item(self.fill_template(template, content=content), position)
        return item if step == 1 else self.fill_template("item * step", item=item, step=step)

    def look_up_cell(self, matrix: Floats | Ints, row: Operand, column: Operand) -> Sql:
        """Return an entry of a constant `matrix`."""
        position = self.fill_template("(i - 1) * n + j", i=row, n=matrix.shape[1], j=column)
        return self.look_up_item(matrix.ravel(), position)

    def dot_row(self, vector: Sql, matrix: Floats, row: Operand) -> Sql:
        """Return the product of `vector` and one `row` of a constant `matrix`."""
        return self.sum_mapped(
            vector,
            lambda x, i: self.fill_template("x * y", x=x, y=self.look_up_cell(matrix, row, i)),
        )

    def apply_quantized_map(self, vector: Sql, matrix: Floats | None) -> Sql:
        """Return `vector @ matrix`, quantised; None is the identity."""
        if matrix is None or np.array_equal(matrix, np.eye(len(matrix))):
            return vector
        vector = self.define_variable("vector", vector)
        return self.map_range(
            matrix.shape[1], lambda j: self.quantize_value(self.dot_row(vector, matrix.T, j))
        )

    def compute_squared_norm(self, vector: Sql) -> Sql:
        return self.sum_mapped(vector, lambda x, _: self.fill_template("x * x", x=x))

    def clip_value(self, value: Sql, limit: Operand) -> Sql:
        """Return `value` clipped to ±`limit`. Some dialects give a number for NULL."""
        return self.fill_template("LEAST(GREATEST(x, -bound), bound)", x=value, bound=limit)

    def quantize_value(self, value: Sql) -> Sql:
        """As `quantize_values`, for a `value` that is not NULL."""
        return self.round_to_step(self.clip_value(value, GRID_LIMIT), GRID_STEP)

    def round_to_step(self, value: Sql, step: float) -> Sql:
        """Round half to even, which the dialects' ROUND functions do not agree on."""
        return self.fill_template("(x + shift) - shift", x=value, shift=_ROUNDING_OFFSET * step)

    def compute_odds(self, log_scores: Sql) -> Sql:
        """Return the quantised exponentials of `log_scores`, relative to the largest.

        The exponent is bounded, as PostgreSQL raises an error if EXP underflows.
        """
        scores = self.define_variable("log_scores", log_scores)
        best, template = (
            self.define_variable("best", self.find_max(scores)),
            "EXP(GREATEST(x - y, -30.0))",
        )
        return self.map_items(
            scores,
            lambda x, _: self.round_to_step(self.fill_template(template, x=x, y=best), GRID_STEP),
        )


@cache
def _parse_template(template: str, dialect: str) -> Sql:
    """Parse `template`, in which a number with a decimal point is a double."""
    root = sqlglot.parse_one(template, read=dialect)
    for literal in root.find_all(exp.Literal):
        if literal.is_number and "." in literal.name:
            literal.set("this", _format_double(float(literal.name)))
    for bracket in root.find_all(exp.Bracket):  # or sqlglot would shift a position by 1
        bracket.set("offset", 1)
    return root


def _format_double(value: float) -> str:
    """Return a literal with an exponent; without one, DuckDB and Spark read a DECIMAL."""
    text = repr(float(value))
    return text if "e" in text else f"{text.removesuffix('.0')}e0"


def _find_grid_step(values: Floats) -> float:
    """Return the largest power of two up to 1 of which all `values` are multiples; 1 if none is."""
    if np.abs(values).max(initial=0) < 2.0**30:
        ticks = values * 2.0**_MAX_FRACTION_BITS
        if (ticks == np.rint(ticks)).all():
            bits = int(np.bitwise_or.reduce(ticks.astype(np.int64), None)) | 1 << _MAX_FRACTION_BITS
            return (bits & -bits) / 2.0**_MAX_FRACTION_BITS
    return 1.0
