"""One pass through each part that leans on a dependency. `.ci/compatibility` runs it on other versions."""

from tests.project.test_annotations import MISSING
from tests.support.otlp import Receiver
from tests.support.ports import free_port
from tests.support.programs import cli_json, require_module, run_cli, run_script


def test_tasks_objects_telemetry_and_the_commands(tmp_path):
    require_module("numpy")
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "shipped.py").write_text("VALUE = 7")
    (tmp_path / "code" / ".gitignore").write_text("*.log")
    program = """
        import subprocess, sys, urllib.request
        import numpy, obsray, structlog
        from obsray.util.metrics import Counter

        url = obsray.init(num_cpus=2, runtime_env={"working_dir": sys.argv[1]}).dashboard_url

        @obsray.remote
        def total(array):
            import shipped
            structlog.get_logger().info("adding")
            Counter("sums").inc()
            return int(array.sum()) + shipped.VALUE

        @obsray.remote
        class Echo:
            async def say(self, value):
                return value

        result = total.remote(obsray.put(numpy.ones(1_000_000)))
        assert obsray.get(Echo.remote().say.remote(result)) == 1_000_007

        def page(path):
            request = urllib.request.Request(f"http://{url}{path}", headers={"Authorization": "Bearer secret"})
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read().decode()

        assert "<html" in page("/")
        assert "sums_total 1" in page("/metrics")
        subprocess.run([sys.executable, "-m", "obsray", "status"], check=True)
    """
    with Receiver("grpc") as receiver:
        env = receiver.env() | {"OBSRAY_TOKEN": "secret", "OTEL_RESOURCE_ATTRIBUTES": "team=a"}
        run_script(program, tmp_path, tmp_path / "code", env=env)
    assert receiver.spans("total")[0].resource["team"] == "a"
    assert "adding" in [line.body for line in receiver.logs()]
    assert "sums" in receiver.metrics()
    assert cli_json("sql", "select state from tasks where label = 'total'") == [{"state": "FINISHED"}]
    assert "task.finished" in run_cli("events").stdout
    assert "events" in run_cli("--help").stdout
    assert "--follow" in run_cli("events", "--help").stdout
    assert run_cli("events", "--no-such-option", check=False).returncode == 2
    assert cli_json("audit")[0]["lost"] == 0


def test_data_tune_and_serve(tmp_path):
    for name in ("fastapi", "pandas"):
        require_module(name)
    (tmp_path / "rows.csv").write_text("city,n\nOslo,1\nLima,2\nOslo,3\n")
    program = """
        import sys, urllib.request
        import fastapi, obsray
        from obsray import data, serve, tune

        folder, port = sys.argv[1], int(sys.argv[2])
        obsray.init(num_cpus=2)

        rows = data.read_csv(f"{folder}/rows.csv").map_batches(lambda df: df, batch_format="pandas")
        rows.map_batches(lambda batch: batch).groupby("city").sum("n").write_parquet(f"{folder}/out")
        assert sorted(row["sum(n)"] for row in data.read_parquet(f"{folder}/out").take_all()) == [2, 4]

        def trial(config: UNKNOWN):
            tune.report({"score": config["x"]})

        tuner = tune.Tuner(trial, param_space={"x": 3}, run_config=tune.RunConfig(storage_path=folder))
        assert tuner.fit().get_best_result("score", "max").metrics["score"] == 3

        app = fastapi.FastAPI()

        @serve.deployment
        @serve.ingress(app)
        class Doubler:
            def __init__(self, unused: UNKNOWN = None):
                pass

            @app.get("/double")
            def double(self, n: int) -> int:
                return 2 * n

        serve.start(http_options={"port": port})
        serve.run(Doubler.bind())
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert opener.open(f"http://127.0.0.1:{port}/double?n=21").read() == b"42"
    """
    run_script(program.replace("UNKNOWN", MISSING), tmp_path, tmp_path, free_port())
