"""JSON type aliases. The command imports them before it has checked for NumPy."""

from typing import Any

Record = dict[str, Any]
"""A JSON object, such as the content of run.json or one of its entries."""
