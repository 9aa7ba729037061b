"""The coding session that `coding_session` replays. A model this small must be told each step."""

import random
from typing import NamedTuple


class Turn(NamedTuple):
    instruction: str
    tool: str
    result: str


def _tool(name: str, description: str, **arguments: str) -> dict:
    properties = {key: {"type": "string", "description": text} for key, text in arguments.items()}
    parameters = {"type": "object", "properties": properties, "required": list(arguments)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    _tool("read_file", "Read a file of the project.", path="The path of the file."),
    _tool("search", "Search the project's files for a text.", text="The text to search for."),
    _tool(
        "edit_file",
        "Replace one piece of text in a file with another.",
        path="The path of the file.",
        old="The text to replace.",
        new="The text to put in its place.",
    ),
    _tool("run_tests", "Run one file of tests.", path="The path of the test file."),
]


def _conventions(count: int) -> str:
    pick = random.Random(0)
    things = ("function", "module", "migration", "query", "handler", "class", "fixture", "job")
    places = ("billing", "shipping", "stock", "accounts", "reports", "search")
    duties = (
        *("has type annotations", "logs its failures once", "takes its clock as an argument"),
        *("keeps money in whole cents", "has a test of its own", "raises errors with a cause"),
    )
    return "\n".join(
        f"- Each {pick.choice(things)} in {pick.choice(places)} {pick.choice(duties)}."
        for _ in range(count)
    )


SYSTEM = (
    "You are a coding agent that works on a Python shop. These are the project's conventions.\n"
    f"{_conventions(230)}\nDo what the user asks by calling exactly one tool."
)

_INVOICE = '''\
from dataclasses import dataclass

from shop.billing.rates import tax_rate


@dataclass
class Line:
    name: str
    cents: int
    quantity: int


def subtotal(lines: list[Line]) -> int:
    return sum(line.cents for line in lines)


def total(lines: list[Line], country: str) -> int:
    """In cents, with tax."""
    before_tax = subtotal(lines)
    return int(before_tax * (1 + tax_rate(country)))
'''
_PARCELS = """\
from shop.stock.items import Item

MAX_GRAMS = 20000


def weight(items: list[Item]) -> int:
    return sum(item.grams * item.quantity for item in items)


def parcels_needed(items: list[Item]) -> int:
    return weight(items) // MAX_GRAMS


def label(order_id: int, number: int, count: int) -> str:
    return f"Order {order_id}, parcel {number} of {count}"
"""


def _failure(test: str, got: int, expected: int) -> str:
    return (
        f"FAILED {test}\n    assert actual == expected\nE   AssertionError: assert {got} == "
        f"{expected}\n1 failed, 7 passed in 0.21s"
    )


def _read(path: str, text: str) -> Turn:
    return Turn(f"Read the file {path}", "read_file", text)


def _search(text: str, found: str) -> Turn:
    return Turn(f'Search the project for "{text}"', "search", found)


def _test(path: str, output: str) -> Turn:
    return Turn(f"Run the tests in {path}", "run_tests", output)


def _edit(path: str, old: str, new: str) -> Turn:
    instruction = f'Edit the file {path}. Replace "{old}" with "{new}"'
    diff = f"Edited {path}:\n-    {old}\n+    {new}"
    return Turn(instruction, "edit_file", diff)


TURNS = [
    _test("tests/test_invoice.py", _failure("test_two_of_a_kind", 450, 900)),
    _search("def subtotal", "shop/billing/invoice.py:13:def subtotal(lines: list[Line]) -> int:"),
    _read("shop/billing/invoice.py", _INVOICE),
    _edit(
        "shop/billing/invoice.py",
        "return sum(line.cents for line in lines)",
        "return sum(line.cents * line.quantity for line in lines)",
    ),
    _test("tests/test_invoice.py", _failure("test_tax_is_rounded", 1070, 1071)),
    _edit(
        "shop/billing/invoice.py",
        "return int(before_tax * (1 + tax_rate(country)))",
        "return round(before_tax * (1 + tax_rate(country)))",
    ),
    _test("tests/test_invoice.py", "8 passed in 0.19s"),
    _test("tests/test_parcels.py", _failure("test_a_light_order_needs_one_parcel", 0, 1)),
    _search("MAX_GRAMS", "shop/shipping/parcels.py:3:MAX_GRAMS = 20000"),
    _read("shop/shipping/parcels.py", _PARCELS),
    _edit(
        "shop/shipping/parcels.py",
        "return weight(items) // MAX_GRAMS",
        "return (weight(items) + MAX_GRAMS - 1) // MAX_GRAMS",
    ),
    _test("tests/test_parcels.py", "8 passed in 0.17s"),
]
