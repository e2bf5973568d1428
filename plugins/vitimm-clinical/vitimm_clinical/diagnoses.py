"""The `diagnoses` modality, which is text only. The core's cut-off decides which diagnoses a stay contains."""

from vitimm_core import Stay, hookimpl


@hookimpl
def load(stay: Stay) -> list[str] | None:
    """Return the distinct titles of the stay's diagnoses, most recent first, or None if it has none."""
    is_diagnosis = stay.event_arrays["kind"] == "diagnosis"
    columns = (stay.event_arrays[name][is_diagnosis] for name in ("hours", "variable", "text", "code"))
    diagnoses = [
        # In a long table, `variable` may be just "diagnosis", with the diagnosis itself in `text`.
        (hours, f"{title}: {text}" if title and text else title or text or code)
        for hours, title, text, code in zip(*columns, strict=True)
    ]
    titles: dict[str, str] = {}
    # The text encoder truncates at the end, so this order loses the oldest diagnoses first.
    for _, title in sorted(diagnoses, key=lambda row: (-row[0], row[1].casefold(), row[1])):
        if title:
            titles.setdefault(title.casefold(), title)
    return list(titles.values()) or None


@hookimpl
def describe(data: list[str]) -> str:
    return f"Diagnoses: {'; '.join(data)}."
