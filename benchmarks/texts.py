"""What the benchmarks ask about."""

import random

TOPICS = (
    *("tides", "bread", "glaciers", "chess", "bridges", "bees", "comets", "violins"),
    *("maps", "deserts", "clocks", "rivers", "wool", "lighthouses", "salt", "kites"),
)
_WHO = ("clerk", "driver", "porter", "cook", "guide", "nurse", "pilot", "warden")
_DOES = ("checks", "counts", "cleans", "labels", "weighs", "locks", "moves", "signs for")
_WHAT = ("parcels", "keys", "crates", "tickets", "lamps", "ledgers", "barrels", "tools")
_WHEN = ("at dawn", "before lunch", "on Fridays", "after each delivery", "at closing time")

NOTICE = (
    "The harbour office opens at eight and closes at five, except on market days, when it stays "
    "open until seven. Visiting boats must report to the office within one hour of arrival, and "
    "pay for their berth in advance. Fresh water is available on the north quay, and fuel on the "
    "south quay. Dogs must be kept on a lead, children must wear life jackets on the pontoons, and "
    "nobody may swim inside the breakwater. In a storm, follow the instructions of the harbour "
    "master, who can be reached by radio at any time of day or night."
)

ORDER_SCHEMA = {
    "type": "object",
    "properties": {
        "product_name": {"type": "string", "maxLength": 30},
        "quantity": {"type": "integer", "minimum": 1, "maximum": 999},
        "destination_city": {"type": "string", "maxLength": 30},
        "is_urgent": {"type": "boolean"},
    },
    "required": ["product_name", "quantity", "destination_city", "is_urgent"],
    "additionalProperties": False,
}


def handbook(seed: object, rules: int) -> str:
    """A system prompt of about 14 tokens a rule. Two seeds differ from the first word."""
    pick = random.Random(str(seed))
    lines = [
        f"Rule {number}: the {pick.choice(_WHO)} {pick.choice(_DOES)} the {pick.choice(_WHAT)} "
        f"{pick.choice(_WHEN)}."
        for number in range(1, rules + 1)
    ]
    return f"{pick.randrange(10**6)} is this depot's number. Answer by its rules.\n" + " ".join(
        lines
    )


def order(seed: object) -> str:
    pick = random.Random(str(seed))
    city = pick.choice(("Lisbon", "Oslo", "Cairo", "Quito", "Perth", "Osaka"))
    hurry = pick.choice(("It is urgent.", "There is no hurry."))
    return (
        f"Please send {pick.randrange(2, 90)} {pick.choice(_WHAT)} to {city}. {hurry}\n"
        "Extract this order as JSON."
    )


def edit(seed: object) -> str:
    hour = random.Random(str(seed)).choice(("six", "nine", "ten", "eleven"))
    return f'Repeat this text exactly, but change "eight" to "{hour}".\n\n{NOTICE}'
