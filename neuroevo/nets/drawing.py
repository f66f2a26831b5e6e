"""Drawing one net as a self-contained SVG picture."""

from collections.abc import Sequence
from xml.etree import ElementTree

import numpy as np

from neuroevo.core.errors import InputError
from neuroevo.nets.graph import Graph
from neuroevo.nets.wiring import wiring

POSITIVE = "#1769aa"
NEGATIVE = "#e69f00"
# For each role: the node's colour, the anchor of its label, and the label's offset to the right and down.
ROLES = {
    "input": ("#8a939f", "end", -12, 4),
    "hidden": ("#009e73", "middle", 0, -11),
    "output": ("#1c2430", "start", 12, 4),
}
CAPTION_HEIGHT = 22


def drawing(graph: Graph, names: Sequence[str] | None) -> str:
    """Return the SVG text. `names` label the inputs and then the outputs."""
    graph = graph.pruned()
    count = graph.n_inputs + graph.n_outputs
    if names is None:
        names = [f"x{i}" for i in range(graph.n_inputs)] + [f"y{i}" for i in range(graph.n_outputs)]
    if len(names) != count:
        raise InputError(f"names needs {count} entries, the inputs and then the outputs, not {len(names)}.")
    plan = wiring(graph, np.abs(graph.weight), list(map(str, names)))
    height = plan.height + CAPTION_HEIGHT
    size = {"width": str(plan.width), "height": str(height), "viewBox": f"0 0 {plan.width} {height}"}
    svg = ElementTree.Element("svg", size, xmlns="http://www.w3.org/2000/svg", style="font: 12px sans-serif")

    def add(parent: ElementTree.Element, tag: str, text: str = "", **values: object) -> ElementTree.Element:
        attributes = {name.replace("_", "-"): str(value) for name, value in values.items()}
        element = ElementTree.SubElement(parent, tag, attributes)
        element.text = text
        return element

    add(svg, "rect", width="100%", height="100%", fill="white")
    for edge in plan.edges:
        colour = POSITIVE if edge.weight >= 0 else NEGATIVE
        dashes = "6 4" if edge.delayed else "none"
        line = add(svg, "path", d=edge.path, stroke=colour, stroke_width=edge.width, stroke_dasharray=dashes)
        line.attrib |= {"fill": "none", "opacity": "0.7"}
        add(line, "title", f"weight {edge.weight:.3g}")
    for node in plan.nodes:
        colour, anchor, right, down = ROLES[node.role]
        add(svg, "circle", cx=node.x, cy=node.y, r=7, fill=colour, stroke="white", stroke_width=2)
        add(svg, "text", node.name, x=node.x + right, y=node.y + down, text_anchor=anchor)
    shown = f"{len(plan.edges)} of " * (len(plan.edges) < len(graph.weight))
    key = "Blue is positive and orange negative" + "; a dashed edge is delayed" * graph.recurrent
    caption = f"{shown}{len(graph.weight)} edges. {key}."
    add(svg, "text", caption, x=plan.width / 2, y=height - 8, text_anchor="middle", fill=ROLES["input"][0])
    return ElementTree.tostring(svg, encoding="unicode")
