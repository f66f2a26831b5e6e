"""The pages as Chromium lays them out. One browser opens them all, each in a frame."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --dump-dom"
)
PROBE = """
const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom - 2 && b.top < a.bottom - 2;
const look = frame => {
  const page = frame.contentDocument, all = (css, root = page) => [...root.querySelectorAll(css)];
  all("details").forEach(one => one.open = true);
  const labels = all("svg").flatMap(svg => {
    const edge = svg.getBoundingClientRect(), texts = all("text", svg);
    const boxes = texts.map(text => text.getBoundingClientRect());
    return boxes.map((box, at) => ({
      text: texts[at].textContent,
      size: Math.min(box.height, texts[at].getBBox().height),
      cut: box.left < edge.left - 1 || box.right > edge.right + 1 || box.bottom > edge.bottom + 1,
      covered: boxes.slice(0, at).some(other => meet(box, other)),
    }));
  });
  return {
    title: page.title,
    text: page.body.innerText,
    alts: all("img").map(image => image.alt),
    labels,
    markup: all("q, #q, script").length,
    broken: all("img").filter(image => !image.naturalWidth).length,
    overflowing: all("html, section").filter(one => one.scrollWidth > one.clientWidth).map(one => one.id),
    edges: all(".wiring path").length,
  };
};
onload = () => document.querySelector("pre").textContent =
  JSON.stringify([...document.querySelectorAll("iframe")].map(look));
"""


@pytest.fixture(scope="module")
def seen(request, tmp_path_factory):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not browser:
        pytest.skip("needs Chromium on PATH")
    pages, folder = request.getfixturevalue("pages"), tmp_path_factory.mktemp("browser")
    frames = "".join(
        f'<iframe width="1200" srcdoc="{html.escape(page)}"></iframe>' for page in pages.values()
    )
    (folder / "all.html").write_text(
        f'<!doctype html><meta charset="utf-8"><pre></pre><script>{PROBE}</script>{frames}', encoding="utf-8"
    )
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium's sandbox refuses root
    flags = [*FLAGS.split(), f"--user-data-dir={folder / 'profile'}", *["--no-sandbox"] * as_root]
    dumped = subprocess.run(
        [browser, *flags, (folder / "all.html").as_uri()], capture_output=True, check=True, timeout=300
    ).stdout.decode()
    found = json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dumped, re.DOTALL)[1]))
    return dict(zip(pages, found, strict=True))


def test_class_column_and_file_names_stay_text(seen, names):
    assert {name: page["markup"] for name, page in seen.items()} == dict.fromkeys(seen, 0)
    for kind in ("images", "uncertified", "folds"):
        assert all(name in seen[kind]["text"] for name in names["classes"])
    assert {*names["columns"], *names["classes"]} <= {label["text"] for label in seen["folds"]["labels"]}
    assert seen["images"]["title"].startswith(names["task"])
    assert any(alt.endswith(names["file"]) for alt in seen["images"]["alts"])


def test_every_image_loads_and_nothing_spills_sideways(seen):
    for name, page in seen.items():
        assert (name, page["broken"], page["overflowing"]) == (name, 0, [])


def test_no_label_is_cut_off_covered_or_tiny(seen):
    for name, page in seen.items():
        bad = [label for label in page["labels"] if label["cut"] or label["covered"] or label["size"] < 10]
        assert page["labels"] and not bad, name


def test_a_small_graph_is_drawn_whole_and_a_large_one_in_part(seen):
    assert seen["20 edges"]["edges"] == 20
    large = seen["20,000 edges"]
    assert 20 < large["edges"] < 100 and f"{large['edges']} of the 20,000 edges" in large["text"]
