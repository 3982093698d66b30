"""`python -m moeferry.bench`: its output and its checks. Nothing here depends on speed."""

import json

import pytest
import torch
from ranks import printed_by

from moeferry.bench.__main__ import main
from moeferry.bench.settings import Settings
from moeferry.bench.workload import Workload, WrongResult

SMALL = ["--device", "cpu", "--hidden", "200", "--tokens", "9", "--samples", "1"]


@pytest.mark.usefixtures("pool")  # For its fork server.
def test_it_measures_every_library_but_not_the_stand_in(tmp_path):
    status, table = printed_by(main, [*SMALL, "--payload", "fp8", "--output", str(tmp_path / "peers.json")])
    assert status == 0
    report = json.loads((tmp_path / "peers.json").read_text())
    assert [(row["name"], row["layout"]) for row in report["rows"]] == [
        ("moeferry, Python", "rank"),
        ("moeferry, Python", "expert"),
        ("moeferry, adapter", "rank"),
        ("moeferry, adapter", "expert"),
        ("all_to_all_single", "rank"),
        ("all_to_all, reuse", "rank"),
        ("all_to_all, bare", "rank"),
    ]
    shape = {
        "device": "cpu",
        "ranks": 2,
        "nodes": 1,
        "experts": 256,
        "top_k": 8,
        "hidden": 200,
        "tokens": 9,
        "payload": "fp8",
    }
    for row in report["rows"]:
        assert row.items() >= shape.items() and row["dispatch_us"] > 0 and f"{row['combine_us']:.1f}" in table
    assert "stand-in" in report["skipped"][0]["reason"] and "stand-in" in table


def bench_two_nodes():
    return printed_by(main, [*SMALL, "--nodes", "2", "--libraries", "moeferry", "torch", "--json"])


def test_it_joins_torchrun_and_pretends_nodes(pool):
    (status, output), *others = pool.launch(bench_two_nodes, 4)
    assert status == 0 and others == [(0, "")] * 3
    report = json.loads(output)
    assert report["network"] == "host"
    assert [(row["ranks"], row["nodes"]) for row in report["rows"]] == [(4, 2)] * 3


@pytest.mark.parametrize("wrong", [0.0, torch.nan, 2.0])
def test_a_wrong_value_is_noticed(wrong):
    settings = Settings("cpu", 1, 4, 2, 8, (3,), "bf16", 1, (), 1, 1)
    work = Workload(settings, 3, 0, torch.device("cpu"))
    out = work.run_experts(work.x, None)
    work.check(out, "rank", weighted=False)
    out[1, 5] *= wrong
    with pytest.raises(WrongResult, match="1 of 3 tokens"):
        work.check(out, "rank", weighted=False)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--ranks 3", "multiple of --ranks"),
        ("--top-k 300", "must not exceed"),
        ("--tokens 0", "positive"),
        ("--ranks 2 --nodes 3", "--nodes is 3"),
    ],
)
def test_wrong_usage(options, words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(options.split())
    assert words in capsys.readouterr().err
