"""What a run's own page says."""

import re

import pytest
from histories.invented import CASE, CONFIG, finding, timing, write
from markupsafe import Markup
from msgspec.structs import replace

from moehunt.reports.records.run import Counts, OptionResult, load_run
from moehunt.reports.render.coverage import coverage_rows
from moehunt.reports.render.html import run_html
from moehunt.reports.render.junit import junit_xml


def page_text(folder, command, **fields):
    return Markup(run_html(load_run(write(folder, 0, command, **fields)))).striptags()


def option(name, value, judged, covered=False):
    return OptionResult(option=name, value=value, judged=judged, covered=covered)


def test_it_shows_the_timings(tmp_path):
    timings = [
        timing(100, floor=61.5),
        timing(150, target="vllm"),
        timing(0, target="torch", outcome="refused", reason="no bf16"),
    ]
    page = page_text(tmp_path, "bench", timings=timings)
    assert all(words in page for words in ("100.0", "61.5", "1.50x", "torch refused: no bf16"))


def test_it_gives_each_formats_lead_over_the_fastest_peer_rested_and_under_load(tmp_path):
    int4 = CONFIG._replace(format="int4")
    timings = [
        timing(100, target="triton", sustained=110),
        timing(50, target="triton-function", sustained=55),
        timing(150, target="vllm", sustained=154),
        timing(100, int4, "triton"),
        timing(80, int4, "vllm-humming"),
    ]
    page = page_text(tmp_path, "bench", timings=timings)
    assert re.search(
        r"bf16 ?1 ?1.50x ?1.40x ?1.50x ?vllm on .*int4 ?1 ?0.80x ?- ?▼ 0.80x ?vllm-humming on", page
    )
    assert re.search(r"Under sustained load lead 1.40x.*110.0 ?1.40x ?55.0 ?154.0", page)
    assert page.count("vllm-humming") == 2  # and no column in the bf16 layer


def test_a_slowdown_comes_with_its_config_and_its_amount(tmp_path):
    run = load_run(write(tmp_path, 0, "bench", timings=[timing(125, before=100, slower=True)]))
    for report in (Markup(run_html(run)).striptags(), junit_xml(run)):
        assert f"is 25.0% SLOWER on {CONFIG}" in report


def test_coverage_has_the_defaults_and_keeps_values_apart_from_their_counts(tmp_path):
    options = [option("activation", "gelu", 30, True), option("ep_size", "2", 100, True)]
    options += [option("dtype", "fp32", 100, True), option("swiglu_limit", "7.0", 0)]
    page = page_text(tmp_path, "hunt", options=options)
    assert "silu (70 cases) default gelu (30 cases)" in page
    assert "2 (100 cases)" in page
    assert "(0 cases) default" not in page and "fp32 (100 cases) default" not in page
    assert "Not tried: swiglu_limit=7.0" in page


@pytest.mark.parametrize(
    ("result", "status"),
    [
        (option("swiglu_limit", "0.5", 0), "failed"),  # only the shrunk case had it
        (option("swiglu_limit", "1.5", 0), "failed"),
        (option("swiglu_limit", "7.0", 9), "failed"),
        (option("swiglu_limit", "7.0", 0), "not tried"),
        (option("routing", "given", 60, True), "covered"),  # in the case, but not a condition of the failure
        (option("activation", "gelu", 1), "no effect shown"),
    ],
)
def test_an_option_that_failed_is_not_called_untried(result, status):
    needs = ("swiglu_limit=0.5 or 1.5; passes with None, 7.0",)
    found = replace(finding(needs=needs), case=CASE.replace(swiglu_limit=0.5))
    assert coverage_rows([result], [found], 60)[-1].status == status


def test_a_findings_count_is_reconciled_with_the_runs(tmp_path):
    page = page_text(
        tmp_path, "hunt", findings=[finding(occurrences=15)], counts=Counts(judged=60, failed=14)
    )
    assert "in 15 cases, counting probes. In all, 14 of the 60 judged cases failed" in page
