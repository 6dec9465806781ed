"""The plots have readable axes for any values."""

import json
import random
from itertools import product

from tests.dashboard.replay import JobReplay

# Redraws a figure with other data, and returns its tick labels.
REDRAW_SCRIPT = """async (card, [data, isNewPlot]) => {
    const plot = card.querySelector(".plot");
    const [script, ...otherScripts] = card.querySelectorAll("script");
    if (isNewPlot) plot.replaceWith(plot.cloneNode());
    otherScripts.forEach((other) => other.remove());
    script.textContent = JSON.stringify(data);
    dispatchEvent(new Event("pageshow"));
    await new Promise(setTimeout);
    return ["x", "y"].map((axis) => [...card.querySelectorAll(`.${axis}tick text`)]
        .filter((label) => label.style.display !== "none").map((label) => label.textContent));
}"""


def assert_distinct_ticks(card, data, is_new_plot):
    for labels in card.evaluate(REDRAW_SCRIPT, [data, is_new_plot]):
        assert 1 < len(labels) == len(set(labels)), data


def test_axes_have_distinct_ticks_for_one_model_and_for_similar_models(
    page, backend, result_directory
):
    page.goto(f"/jobs/{JobReplay(backend, result_directory).run_to_completion().id}")
    card, rng = page.locator("[data-figure=frontier]"), random.Random(0)
    data = json.loads(card.locator("script").text_content())

    def build_point(index, latency, score):
        scores = dict.fromkeys(("score", "low", "high"), score)
        return data["points"][index] | {"costs": {"latency": latency}, "val": scores}

    # For one value in four, the logarithms of a point and of its label differ in the last bit.
    for _ in range(36):
        assert_distinct_ticks(
            card, data | {"points": [build_point(0, rng.uniform(0.01, 0.1), 0.9)]}, True
        )
    for ratio, score in product((1, 1 + 1e-15, 1.001, 9.9, 10, 17, 1e4), (0, 1)):
        points = [build_point(0, 0.0464, score), build_point(1, 0.0464 / ratio, score)]
        assert_distinct_ticks(card, data | {"points": points}, False)

    card = page.locator("[data-figure=curves]")
    for losses in ([0.5], [0], [None], [0, 0], [0.5, None], [1e-9, 1e9]):
        points = [["c1", 0.001 * index, loss] for index, loss in enumerate(losses)]
        assert_distinct_ticks(card, points, True)


def test_mode_bar_does_not_overlap_the_plot_area(page, backend, result_directory):
    page.goto(f"/jobs/{JobReplay(backend, result_directory).run_until_models(1).id}")
    mode_bar, area = (
        page.locator(f"#frontier .{css_class}").bounding_box()
        for css_class in ("modebar", "nsewdrag")
    )
    assert mode_bar["y"] + mode_bar["height"] <= area["y"]
