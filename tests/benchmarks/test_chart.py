from benchmarks.__main__ import line
from benchmarks.chart import panels
from benchmarks.measure import Result


def test_the_chart_has_a_bar_for_every_proxy_whatever_lines_come_between():
    results = [
        Result("streams held", 9750, "streams"),
        Result("idle: nginx", 14.7, "KiB"),
        Result("idle: Caddy", 74, "KiB"),
        Result("a heartbeat", 27, "ms"),
        Result("idle: session", 12.8, "KiB"),
        Result("idle / Caddy", 0.17, "x", at_most=0.3),
        Result("service: memory", 73, "MiB"),
    ]
    assert panels("\n".join(map(line, results))) == {
        "idle": {"nginx": (14.7, "KiB"), "Caddy": (74, "KiB"), "session": (12.8, "KiB")}
    }
