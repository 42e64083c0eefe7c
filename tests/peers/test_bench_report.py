"""The tables that are made of stepfuse-bench's JSON."""

from report import report


def tables(cases):
    entries = [
        {"name": f"{name}/iterations:7/manual_time", "median_us": 10, "spread": 0, **counters}
        for name, counters in cases.items()
    ]
    run = {"context": {"device": "a card", "copy_gb_per_s": "4000"}, "benchmarks": entries}
    return "\n".join(report(run))


def share(of_copy):
    return {"gb_per_s": 4000 * of_copy, "share_of_copy": of_copy}


def beside(baseline_us, workspace_mib=0):
    ratio = 10 / baseline_us
    return {"baseline_us": baseline_us, "times_baseline": ratio, "workspace_mib": workspace_mib}


def test_the_headline_cases_end_with_their_geometric_mean():
    text = tables(
        {
            "headline/rope/forward/bf16/8x8": share(0.25),
            "headline/rope/backward/bf16/8x8": share(1),
        }
    )
    assert "| rope | forward | bf16 | 8x8 | 10.0 | 0.0% | 1,000 | 25.0% |" in text
    assert text.endswith("Geometric mean of these 2: 50.0%.")


def test_a_chunked_loss_is_set_beside_its_gemms():
    text = tables({"chunked/linear_jsd/one_pass/bf16/8x8x8": beside(8, 1536)})
    assert "| 10.0 | 8.0 | 1.250 | 1,536 |" in text


def test_flash_norm_shows_its_gain_or_loss_for_each_pass_that_was_run():
    text = tables(
        {
            "flash/flash_norm_linear/forward/bf16/1x8x8": beside(12.5),
            "flash/flash_norm_linear/backward/bf16/1x8x8": beside(8),
            "flash/flash_norm_linear/forward/bf16/4x8x8": beside(20),
        }
    )
    assert "| 1x8x8 | 10.0 | 12.5 | +20.0% | 10.0 | 8.0 | -25.0% |" in text
    assert "| 4x8x8 | 10.0 | 20.0 | +50.0% |  |  |  |" in text
