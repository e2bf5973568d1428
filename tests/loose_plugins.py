"""Source fragments of test plugins, and a function that writes them as a loose file."""

from textwrap import dedent

PLUGIN_IMPORTS = "import numpy as np\nfrom vitimm_core import Chart, Panel, Series, hookimpl\n"
LOAD_HOOK = """
@hookimpl
def load(stay):
    rows = stay.events[stay.events["variable"] == "Lactate"]
    return rows["value"].to_numpy(copy=True) if len(rows) else None
"""
RENDER_HOOK = """
@hookimpl
def render(data):
    return data[None] / 20
"""


def write_plugin_file(directory, *fragments, name="mine"):
    """Write `fragments`, by default a plugin that renders lactate values as pixels. Return the value of --modality."""
    path = directory / f"{name}.py"
    path.write_text(PLUGIN_IMPORTS + "".join(map(dedent, fragments or (LOAD_HOOK, RENDER_HOOK))))
    return f"{name}={path}"


def format_hook(signature, *lines):
    """Return the source of a hook with `signature`, whose body is `lines`."""
    return f"\n@hookimpl\ndef {signature}:\n" + "".join(f"    {line}\n" for line in lines)
