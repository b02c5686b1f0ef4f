import socket

import pytest

from obsray import serve
from obsray.serve import config_file
from obsray.serve.build import Plan, build
from obsray.serve.config import AutoscalingConfig, deployment_options
from obsray.serve.exceptions import RayServeException
from tests.serve.world import Model, model


@pytest.mark.parametrize(("options", "cause"), [
    ({"num_replica": 2}, "Did you mean 'num_replicas'"),
    ({"num_replicas": -1}, "num_replicas"),
    ({"num_replicas": "two"}, "num_replicas"),
    ({"num_replicas": 2, "autoscaling_config": {}}, "not both"),
    ({"autoscaling_config": {"min_replicas": 3, "max_replicas": 2}}, "below min_replicas"),
    ({"autoscaling_config": AutoscalingConfig(target_ongoing_requests=0)}, "target_ongoing_requests"),
    ({"autoscaling_config": {"aggregation_function": "median"}}, "median"),
    ({"max_ongoing_requests": 0}, "max_ongoing_requests"),
    ({"max_queued_requests": 0}, "max_queued_requests"),
    ({"ray_actor_options": {"max_restarts": 1}}, "max_restarts"),
    ({"ray_actor_options": {"num_cpus": float("nan")}}, "of CPU"),
    ({"user_config": {"when": object()}}, "JSON"),
    ({"placement_group_bundles": [{"GPU": 1}]}, "must hold the replica"),
    ({"gang_scheduling_config": {"gang_size": 2}}, "gang_scheduling_config is not supported"),
    ({"route_prefix": "/x"}, "serve.run"),
    ({"name": ""}, "printable"),
])  # fmt: skip
def test_a_bad_option_is_refused_with_its_cause(options, cause):
    with pytest.raises(ValueError, match=cause):
        serve.deployment(Model, **options)


def test_options_make_a_copy_in_which_the_later_way_of_scaling_wins():
    fixed = serve.deployment(Model, num_replicas=3, max_ongoing_requests=7)
    scaled = fixed.options(autoscaling_config={"max_replicas": 4})
    assert (
        fixed.autoscaling_config,
        scaled.autoscaling_config.max_replicas,
        scaled.max_ongoing_requests,
    ) == (None, 4, 7)
    assert scaled.options(num_replicas=2).autoscaling_config is None
    assert fixed.options(num_replicas="auto").autoscaling_config.max_replicas == 100


def test_an_application_bound_once_is_shared_and_equal_names_are_numbered():
    shared = model(name="Part")
    built = build(model({"deep": [shared]}, shared, model(name="Part")), Plan("app"))
    assert [spec.name for spec in built.spec.deployments] == ["Part", "Part_1", "Model"]


def test_an_application_that_cannot_work_is_refused_before_it_is_deployed():
    with pytest.raises(TypeError, match=r"\.bind\(\)"):
        build(serve.deployment(Model), Plan("app"))
    with socket.socket() as unpicklable, pytest.raises(TypeError, match=r"'Model'.*cannot be pickled"):
        build(model(unpicklable), Plan("app"))
    for prefix in ("api", "/api/", "/{id}"):
        with pytest.raises(ValueError, match="route_prefix"):
            build(model(), Plan("app", prefix))
    with pytest.raises(ValueError, match="no deployment 'Modle'"):
        build(model(), Plan("app", overrides={"Modle": {}}))
    with pytest.raises(RayServeException, match="external_scaler_enabled"):
        build(model(num_replicas="auto"), Plan("app", external_scaler_enabled=True))


FULL = """\
proxy_location: EveryNode
http_options: {host: 127.0.0.1, port: 9001}
grpc_options: {port: 9000, grpc_servicer_functions: []}
logging_config: {encoding: TEXT, log_level: INFO, logs_dir: null, enable_access_log: true}
applications:
- name: café
  route_prefix: /cafe
  import_path: cafe:app
  runtime_env: {}
  deployments:
  - name: Barista
    num_replicas: auto
    autoscaling_config:
      max_replicas: 3
      policy: {policy_function: "ray.serve.autoscaling_policy:default_autoscaling_policy"}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_is_read_as_windows_saves_it_too(tmp_path, encoding):
    path = tmp_path / "serve.yaml"
    path.write_text(FULL, encoding=encoding, newline="\r\n")
    config = config_file.read(path)
    (app,) = config.applications
    assert (config.http.port, app.name, app.logging_config.enable_access_log) == (9001, "café", True)
    assert app.overrides()["Barista"]["autoscaling_config"] == {"max_replicas": 3, "policy": None}


ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))


@pytest.mark.parametrize(("text", "cause"), [
    ("", "list of `applications`"),
    ("applications:\n- import_path: a:b\n\tname: x", "line 3"),
    ("applications:\n- name: x", "import_path"),
    ("applications:\n- import_path: a:b\n  args: {size:\xa03}", "Line 3 has a no-break space"),
    ("applications:\n- {import_path: a:b, route_prefx: /}", "Did you mean 'route_prefix'"),
    ("applications:\n- {import_path: a:b, name: x, name: y}", "'name' appears twice"),
    ("applications:\n- {import_path: a:b, name: x}\n- {import_path: a:c, name: y}", "route_prefix '/'"),
    ("applications:\n- {import_path: a:b, deployments: [{name: D, num_replicas: x}]}", "'D'.*num_replicas"),
    ("applications: []\ntarget_capacity: 50", "target_capacity is not supported"),
    ("applications: []\nhttp_options: {port: 99999}", "port"),
    ("applications: !!python/object/apply:os.getcwd []", "line 1"),
    pytest.param(ALIASES, "over 1000000 values", id="aliases"),
])  # fmt: skip
def test_a_bad_config_is_refused_in_one_line(tmp_path, text, cause):
    path = tmp_path / "serve.yaml"
    path.write_text(text)
    with pytest.raises(ValueError, match=f"serve.yaml.*{cause}") as caught:
        config_file.read(path)
    assert "\n" not in str(caught.value)


def test_numbers_may_be_quoted_or_have_an_exponent_and_text_may_look_like_one(tmp_path):
    (tmp_path / "serve.yaml").write_text("""
        http_options: {port: "8000", request_timeout_s: 1e2, max_request_body_bytes: 1e6}
        applications:
        - name: 2024
          import_path: a:b
          args: {version: 3}
          runtime_env: {env_vars: {WORKERS: 4, DEBUG: true}}
          deployments:
          - name: D
            version: 1.10
            num_replicas: "2"
            user_config: {lr: 1e-3, commit: 123e456, code: "1e3"}
            ray_actor_options: {memory: 1e9, num_cpus: "0.5", resources: {disk: "1"}}
    """)
    config = config_file.read(tmp_path / "serve.yaml")
    (app,), http = config.applications, config.http
    assert (http.port, http.request_timeout_s, http.max_request_body_bytes) == (8000, 100, 10**6)
    assert (app.name, app.args) == ("2024", {"version": 3})
    assert app.runtime_env == {"env_vars": {"WORKERS": "4", "DEBUG": "true"}}
    options = deployment_options(app.overrides()["D"], "D")
    assert (options.version, options.num_replicas) == ("1.10", 2)
    assert options.user_config == {"lr": 0.001, "commit": "123e456", "code": "1e3"}
    assert options.resources() == {"CPU": 0.5, "memory": 1e9, "disk": 1}
