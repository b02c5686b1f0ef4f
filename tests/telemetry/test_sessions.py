"""Signals over the whole life of a cluster: its start and end, another `init`, forks, many workers."""

import obsray
from tests.support.otlp import Receiver
from tests.support.programs import cli_json, run_script


def test_each_init_gets_its_own_spans_and_counts_and_a_forked_child_adds_only_its_own(tmp_path):
    source = """
        import multiprocessing, os, sys
        import obsray
        from obsray.util.metrics import Counter, Gauge
        from opentelemetry import trace

        tracer, rows = trace.get_tracer("script"), Counter("rows")

        def child():
            with tracer.start_as_current_span("child"):
                for _ in range(500):
                    rows.inc()

        @obsray.remote
        def work(count):
            for _ in range(count):
                rows.inc()
            process = multiprocessing.get_context("fork").Process(target=child)
            process.start(), process.join()

        for count, endpoint in zip((1000, 2000), sys.argv[1:]):
            os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = endpoint
            with tracer.start_as_current_span(f"run {count}"):
                obsray.init(num_cpus=1)
                obsray.get(work.remote(count))
            Gauge("score").set(count)
            obsray.shutdown()
    """
    with Receiver() as first, Receiver() as second:
        run_script(source, tmp_path, first.url, second.url)
        for receiver, count in ((first, 1000), (second, 2000)):
            (root,), (task,), (child,) = (receiver.spans(name) for name in (f"run {count}", "work", "child"))
            assert (task.parent_span_id, child.parent_span_id) == (root.span_id, task.span_id)
            pushed = receiver.metrics()
            assert [point.as_double for point in pushed["rows"].sum.data_points] == [count + 500]
            assert [point.as_double for point in pushed["score"].gauge.data_points] == [count]


def test_one_noisy_worker_among_many_is_cut_and_reported_and_no_file_is_left_for_each(home, monkeypatch):
    @obsray.remote(max_calls=1)
    def speak(number):
        for _ in range(5000 if number == 100 else 0):
            print("noise", "x" * 200)
        print("worker", number)

    monkeypatch.setenv("OBSRAY_LOG_BUDGET", "100KB")
    obsray.init(num_cpus=4, log_to_driver=False)
    obsray.get([speak.remote(number) for number in range(200)])
    obsray.shutdown()

    bodies = [line["body"] for line in cli_json("logs")]
    assert {f"worker {number}" for number in range(200) if number != 100} <= set(bodies)
    noise = [body for body in bodies if body.startswith("noise")]
    assert 0 < sum(map(len, noise)) <= 110_000
    gaps = [it for it in cli_json("events", "--name", "telemetry.gap") if it["reason"] == "LOG_BUDGET"]
    assert sum(gap["attributes"]["count"] for gap in gaps) == 5001 - len(noise) - ("worker 100" in bodies)
    files = [path for path in home.rglob("*") if path.is_file()]
    assert len(files) < 40
    assert sum(path.stat().st_size for path in files) < 2 << 20
