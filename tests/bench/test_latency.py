import pytest

from bicrcl_bench import latency
from support import command, json_lines


def test_the_bundle_is_timed_beside_both_baselines(bundle, data):
    flags = ["--images", data / "test", "--batch-sizes", "1,3", "--rounds", 1, "--json"]
    (report,) = json_lines(command("bicrcl-bench", "latency", bundle, *flags))
    engines = [latency.EAGER, latency.STOCK, latency.BUNDLE]
    found = [(row["batch_size"], row["engine"]) for row in report["results"]]
    assert found == [(size, engine) for size in (1, 3) for engine in engines]
    assert "cores" in report["hardware"]


def test_engines_take_turns_and_the_warm_up_is_not_counted(monkeypatch):
    clock, calls = [0.0], []

    class Engine:
        def __init__(self, *seconds):
            self.seconds = list(seconds)

        def predict(self, batch, batch_size):
            calls.append(batch)
            clock[0] += self.seconds.pop(0)

    monkeypatch.setattr(latency.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(latency, "SETTLE_SECONDS", 0)
    engines = {latency.EAGER: Engine(99, 2, 6), latency.BUNDLE: Engine(99, 0.5, 1.5)}
    _, row = latency.time_engines(engines, ["a", "b", "c"], 2, 2)
    assert (row["speedup"], row["images_per_second"]) == pytest.approx((4, 2))
    assert calls == [["a", "b"]] * 2 + [["c", "a"]] * 2 + [["b", "c"]] * 2
