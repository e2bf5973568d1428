"""The exact items that published methods read, which are narrower than concepts: cuff pressure only, for example."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from vitimm_core.concepts.vocabulary import read_data_file
from vitimm_core.errors import make_unknown_name_error


class ItemList(NamedTuple):
    system: str
    names_by_code: dict[str, str]
    """The method's name for each event code."""
    factors_by_code: dict[str, float]
    """The factor to the method's unit, for the codes that are in another."""

    def applies_to(self, codes: Iterable[str]) -> bool:
        """Return whether any of the event `codes` is in the list's code system."""
        prefix = f"{self.system}/"
        return any(str(code).startswith(prefix) for code in codes)


@cache
def load_item_list(name: str) -> ItemList:
    """Return the list `paper`, `benchmark` or `paper_drugs`."""
    lists = read_data_file("item_lists.toml")
    if name not in lists:
        raise make_unknown_name_error("item list", name, lists)
    system = lists[name]["system"]
    return ItemList(
        system,
        {f"{system}/{code}": variable for variable, codes in lists[name]["codes"].items() for code in codes},
        {f"{system}/{code}": factor for code, factor in lists[name].get("factors", {}).items()},
    )
