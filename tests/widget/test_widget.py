"""The browser's Python side. test_browser.py drives the real thing."""

import json
import random

import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import dtensor_explore as dx

from ..helpers import labelled, values


@pytest.fixture(scope="module")
def table():
    calls = [(torch.sum, values(4)), (F.threshold, values(4), 0.0, 9.0), (F.dropout, values(4))]
    return pd.concat([dx.explore(*call) for call in calls])


def shown(browser, column):
    page = browser.table.page
    return [each["cells"][page["columns"].index(column)] for each in page["rows"]]


def test_it_opens_on_what_matters(table):
    browser = table.dx.browse()
    assert shown(browser, "verdict") == ["✗ incorrect"] * 2 + ["+ missing"]
    assert browser.controls["incorrect"].description == "✗ incorrect (2)"
    assert browser.selected is None


def test_the_filter_can_be_read_and_reused(table):
    browser = table.dx.browse()
    for name, value in {"invalid": True, "source": "P(max)", "redistributes": True}.items():
        browser.controls[name].value = value
    assert set(browser.filtered["source"]) == {"P(max)"}
    assert set(browser.filtered["op"]) == {"aten.sum.default"}
    assert set(browser.filtered["case"]) == set(table.dx.filter(**browser.filter)["case"])
    browser.controls["text"].value = "nothing says this"
    assert browser.table.page["status"].startswith("No rules match")


@pytest.mark.slow
def test_one_page_is_sent_of_a_large_table(table):
    browser = pd.concat([table] * 1500).dx.browse()
    browser.controls["mode"].value = "rows"
    browser.controls["invalid"].value = True
    assert len(json.dumps(browser.table.get_state(["page", "details"]))) < 10_000
    browser.table.sort = {"column": "rule", "descending": True}
    assert shown(browser, "rule")[0] == browser.filtered["rule"].max()
    browser.table.page_number = 10**9
    assert shown(browser, "rule")[-1] == browser.filtered["rule"].min()


def test_a_row_opens_by_position(table):
    browser = table.dx.browse()
    browser.table.selected = browser.table.page["rows"][0]["position"]
    assert browser.selected.rule == shown(browser, "rule")[0]
    assert browser.table.details["repro"] == browser.selected.repro()
    browser.table.selected = len(table) - 1
    assert "random" in browser.table.details["problems"]["repro"]


def test_the_static_table_escapes_text():
    browser = dx.explore(labelled, values(2), "<script>x</script>").dx.browse()
    browser.controls["mode"].value = "rows"
    html = browser._repr_mimebundle_()["text/html"]
    assert "&lt;script&gt;" in html
    assert "<script>" not in html


def test_an_empty_table(table):
    assert "No rules" in table.iloc[:0].dx.browse().table.page["status"]


def test_filtered_is_what_the_screen_shows():
    browser = dx.explore("add", max_samples=6, dispatch=False).dx.browse()
    for verdict in ("missing", "incorrect", "correct", "invalid"):
        browser.controls[verdict].value = verdict == "invalid"
    rules = browser.filtered.dx.rules(recheck=False)
    assert f"of {len(rules):,} rules" in browser.table.page["status"]
    browser.table.sort = {"column": "rule", "descending": True}
    assert list(browser.filtered["rule"].unique()[:15]) == shown(browser, "rule")


def test_a_row_that_is_filtered_away_closes(table):
    browser = table.dx.browse()
    browser.table.selected = browser.table.page["rows"][0]["position"]
    browser.controls["missing"].value = False
    assert browser.selected is not None
    browser.controls["incorrect"].value = False
    assert (browser.selected, browser.table.details) == (None, {})


def test_each_sample_of_stacked_tables_has_its_entry():
    table = pd.concat([dx.explore(torch.abs, values(n)) for n in (4, 6)])
    browser = table.dx.browse()
    menu = browser.controls["sample"]
    assert [menu.label, len(menu.options)] == ["any", 3]
    menu.index = 2
    assert set(browser.filtered["shapes"]) == {table["shapes"].iloc[-1]}
    assert len(table.dx.filter(**browser.filter)) == len(browser.filtered)


def test_rules_and_faults_can_be_browsed(table):
    rules = table.dx.rules()
    browser = rules.dx.browse()
    assert shown(browser, "condition")[-1] == rules.dx.filter(verdict="missing")["condition"].item()
    assert list(browser.filtered.columns) == list(rules.columns)
    assert shown(table.dx.faults().dx.browse(), "rule") == list(table.dx.faults()["rule"])


def test_costs_can_be_shown_sorted_and_filtered(table):
    browser = table.dx.browse()
    for name, value in {"invalid": True, "mode": "rows", "show costs": True}.items():
        browser.controls[name].value = value
    browser.table.sort = {"column": "comm_bytes", "descending": True}
    assert shown(browser, "comm_bytes")[0] == str(browser.filtered["comm_bytes"].max())
    browser.controls["collectives"].index = 1
    assert set(shown(browser, "collectives")) == {browser.controls["collectives"].value}
    assert browser.table.faults[0]["site"] == table.dx.faults()["site"][0]


@pytest.fixture(scope="module")
def add():
    return dx.explore("add", max_samples=6, dispatch=False)


@pytest.mark.parametrize("summed_up", [False, True])
def test_filtered_agrees_with_the_filter_for_every_control(add, summed_up):
    table = add.dx.rules(recheck=False) if summed_up else add
    browser, rng = table.dx.browse(), random.Random(0)
    for _ in range(40):
        name, control = rng.choice(list(browser.controls.items()))
        if name == "text":
            control.value = rng.choice(["", "missing", "alpha", "P(max)"])
        elif isinstance(control.value, bool):
            control.value = not control.value
        else:
            control.index = 0 if control.index else rng.randrange(min(3, len(control.options)))
        assert sorted(browser.filtered.index) == list(table.dx.filter(**browser.filter).index)


def test_no_filter_makes_a_rule_look_truer(add):
    rules = add.dx.rules(recheck=False).set_index("rule")
    browser = add.dx.browse()
    browser.controls["text"].value = "missing"
    assert "1" in shown(browser, "holds")
    for column in ("holds", "samples"):
        assert shown(browser, column) == [str(rules[column][r]) for r in shown(browser, "rule")]


def test_a_rules_line_has_the_verdict_of_the_row_that_it_opens():
    samples = [(values(4), values(4, seed=1)), (values(5), values(5, seed=1))]
    browser = dx.explore(
        torch.nn.functional.mse_loss, samples=samples, inputs="S(0), S(0)"
    ).dx.browse()
    browser.controls["incorrect"].value, browser.controls["correct"].value = False, True
    assert shown(browser, "verdict") == ["✓ correct"] and shown(browser, "elsewhere") == [
        "incorrect"
    ]


def test_showing_a_column_keeps_the_page(add):
    browser = add.dx.browse()
    browser.controls["invalid"].value = True
    browser.table.page_number = 2
    browser.controls["show reason"].value = True
    assert (browser.table.page["number"], browser.table.page["columns"][-1]) == (2, "reason")


@pytest.mark.slow
def test_classes_of_views_can_be_browsed():
    classes = dx.views("reshape", max_dims=2, max_size=4)
    browser = classes.dx.browse()
    assert shown(browser, "when") == list(classes["when"])
    browser.controls["false_negative"].value = True
    browser.controls["refuses"].value = False
    assert set(shown(browser, "outcome")) == {"⇄ gathers"}
    assert browser.filtered.equals(classes.dx.filter(**browser.filter))
    browser.table.selected = browser.table.page["rows"][0]["position"]
    assert "can pass, as _S(" in browser.table.details["explanation"]
