"""The compose file and the configurations that it mounts agree with each other."""

import json
import os
import subprocess
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

import pytest
import yaml

from tests.support.programs import ROOT, require_program


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    """As Compose itself reads them, which needs no Docker daemon."""
    command = [require_program("docker-compose"), "-f", "docker-compose.observability.yml"]
    environment = {**os.environ, "DOCKER_CONFIG": str(tmp_path_factory.mktemp("docker"))}
    done = subprocess.run(
        [*command, "config", "--format", "json"], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def mounted(service, path):
    """The file here that a service sees at `path`."""
    for volume in service["volumes"]:
        if volume["type"] == "bind" and PurePosixPath(path).is_relative_to(volume["target"]):
            found = Path(volume["source"]) / PurePosixPath(path).relative_to(volume["target"])
            assert found.exists(), found
            return found
    raise AssertionError(f"nothing is mounted at {path}")


def is_kept(service, path):
    return any(
        it["type"] == "volume" and PurePosixPath(path).is_relative_to(it["target"])
        for it in service["volumes"]
    )


def flag(service, name):
    (value,) = (it.partition("=")[2] for it in service["command"] if it.lstrip("-").startswith(f"{name}="))
    return value


def config_of(service):
    name = "config" if "collector" in service["image"] else "config.file"
    return yaml.safe_load(mounted(service, flag(service, name)).read_text())


def provisioned(services, kind):
    (path,) = mounted(services["grafana"], f"/etc/grafana/provisioning/{kind}").iterdir()
    return yaml.safe_load(path.read_text())


def test_images_are_pinned_ports_are_on_loopback_and_mounts_exist(services):
    assert services.keys() == {"collector", "prometheus", "loki", "tempo", "grafana"}
    for service in services.values():
        assert service["image"].rpartition(":")[2].lstrip("v").replace(".", "", 2).isdecimal()
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
        for volume in service["volumes"]:
            assert volume["type"] == "volume" or (volume["read_only"] and Path(volume["source"]).exists())


def test_the_collector_listens_on_its_published_ports(services):
    protocols = config_of(services["collector"])["receivers"]["otlp"]["protocols"]
    assert protocols == {"grpc": {"endpoint": "0.0.0.0:4317"}, "http": {"endpoint": "0.0.0.0:4318"}}
    ports = {(port["published"], port["target"]) for port in services["collector"]["ports"]}
    assert ports == {("4317", 4317), ("4318", 4318)}


def test_the_collector_sends_each_signal_where_its_store_listens(services):
    config = config_of(services["collector"])
    endpoints = {
        signal: config["exporters"][name]["endpoint"]
        for signal, pipeline in config["service"]["pipelines"].items()
        for name in pipeline["exporters"]
    }
    tempo = config_of(services["tempo"])["distributor"]["receivers"]["otlp"]["protocols"]["http"]["endpoint"]
    assert endpoints == {
        "metrics": f"http://prometheus:{services['prometheus']['ports'][0]['target']}/api/v1/otlp",
        "logs": f"http://loki:{config_of(services['loki'])['server']['http_listen_port']}/otlp",
        "traces": f"http://tempo:{tempo.removeprefix('0.0.0.0:')}",
    }
    assert "--web.enable-otlp-receiver" in services["prometheus"]["command"]


def test_what_the_collector_acknowledges_is_on_disk_until_delivered(services):
    config = config_of(services["collector"])
    assert "processors" not in config
    for exporter in config["exporters"].values():
        storage = exporter["sending_queue"]["storage"]
        assert storage in config["service"]["extensions"]
        assert is_kept(services["collector"], config["extensions"][storage]["directory"])
        assert exporter["retry_on_failure"]["max_elapsed_time"] == 0


def test_stores_write_to_their_volumes(services):
    assert is_kept(services["prometheus"], flag(services["prometheus"], "storage.tsdb.path"))
    loki = config_of(services["loki"])
    folders = [loki["common"]["path_prefix"], *loki["common"]["storage"]["filesystem"].values()]
    assert all(is_kept(services["loki"], it) for it in [*folders, loki["compactor"]["working_directory"]])
    traces = config_of(services["tempo"])["storage"]["trace"]
    assert all(is_kept(services["tempo"], traces[part]["path"]) for part in ("wal", "local"))


def test_prometheus_finds_its_rules_and_scrapes_nothing(services):
    service = services["prometheus"]
    config, folder = config_of(service), PurePosixPath(flag(service, "config.file")).parent
    assert [mounted(service, folder / it).name for it in config["rule_files"]] == ["alerts.yaml"]
    assert "scrape_configs" not in config


def test_data_sources_point_at_the_stores_and_link_to_each_other(services):
    sources = {it["type"]: it for it in provisioned(services, "datasources")["datasources"]}
    ports = {name: config_of(services[name])["server"]["http_listen_port"] for name in ("loki", "tempo")}
    ports["prometheus"] = services["prometheus"]["ports"][0]["target"]
    assert {kind: urlsplit(it["url"]).netloc for kind, it in sources.items()} == {
        name: f"{name}:{port}" for name, port in ports.items()
    }
    (exemplars,) = sources["prometheus"]["jsonData"]["exemplarTraceIdDestinations"]
    assert exemplars == {"name": "trace_id", "datasourceUid": sources["tempo"]["uid"]}
    assert "exemplar-storage" in flag(services["prometheus"], "enable-feature").split(",")
    assert sources["tempo"]["jsonData"]["tracesToLogsV2"]["datasourceUid"] == sources["loki"]["uid"]
    (field,) = sources["loki"]["jsonData"]["derivedFields"]
    assert (field["matcherRegex"], field["datasourceUid"]) == ("trace_id", sources["tempo"]["uid"])


def test_grafana_finds_the_dashboards(services):
    grafana = services["grafana"]
    (provider,) = provisioned(services, "dashboards")["providers"]
    assert mounted(grafana, provider["options"]["path"]) == ROOT / "grafana" / "json"
    assert mounted(grafana, grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]).is_file()
