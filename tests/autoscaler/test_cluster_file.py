from pathlib import Path

import msgspec
import pytest

from obsray.autoscaler import config
from obsray.autoscaler.machines import node_options
from tests.support.programs import run_cli

SAMPLE = Path(__file__).with_name("cluster.yaml")
TEXT = SAMPLE.read_text()


def test_the_file_is_read_with_its_defaults():
    cluster = config.load(str(SAMPLE))
    assert (cluster.name, cluster.provider.type, cluster.max_workers, cluster.upscaling_speed) == (
        "demo",
        "local",
        8,
        1.5,
    )
    assert cluster.head.resources == {"CPU": 0}
    limits = {
        name: (kind.min_workers, kind.max_workers, kind.idle_timeout)
        for name, kind in cluster.workers.items()
    }
    assert limits == {"cpu": (1, 6, 120), "gpu": (0, 8, 30)}
    assert node_options(cluster.workers["cpu"], "m1") == [
        "--num-cpus=4",
        "--memory=8000000000",
        '--labels={"obsray.io/node-type": "cpu", "obsray.io/machine": "m1"}',
    ]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (
            "max_workers: 8",
            "max_worker: 8",
            "line 4: max_worker is not a known key. Did you mean max_workers?",
        ),
        (
            "max_workers: 6",
            "max_workers: six",
            "line 14: available_node_types.cpu.max_workers must be a number",
        ),
        (
            "max_workers: 6",
            "max_workers: 1.5",
            "line 14: available_node_types.cpu.max_workers must be a whole number",
        ),
        ("max_workers: 6", "max_workers: yes", "must be a number, 0 or more, not 'yes'"),
        (
            "max_workers: 8",
            "max_workers: 0",
            "line 4: max_workers allows 0 workers, but the min_workers add up to 1",
        ),
        ("min_workers: 1", "min_workers: 7", "line 13: available_node_types.cpu.min_workers is 7"),
        (
            "min_workers: 1",
            "max_workers: 7",
            "line 14: available_node_types.cpu.max_workers is given twice, first on line 13",
        ),
        ("GPU: 1", "GPU: -1", "line 16: available_node_types.gpu.resources.GPU must be a number, 0 or more"),
        ("GPU: 1", "GPU: .nan", "line 16: available_node_types.gpu.resources.GPU must be a number"),
        ("GPU: 1", "gpu: 1", "line 16: available_node_types.gpu.resources.gpu must be written GPU"),
        ("CPU: 8, ", "", "line 16: available_node_types.gpu.resources.CPU is missing"),
        ("zone: east", "zone: far east", "line 17: available_node_types.gpu.labels.zone is refused"),
        ("type: local", "type: aws", "line 3: provider.type must be local, ssh or kubernetes, not 'aws'"),
        ("type: local", "type: ssh", "line 2: provider.head_ip is missing"),
        ("type: local", "type: kubernetes", "available_node_types.head.node_config names no image"),
        (
            "head_node_type: head",
            "head_node_type: boss",
            "line 7: head_node_type must be one of head, cpu, gpu",
        ),
        ("cluster_name: demo", "cluster_name: ../up", "line 1: cluster_name must be up to 40 letters"),
        ("cluster_name: demo\n", "", "cluster_name is missing"),
        ("  type: local", "\ttype: local", "Line 3 has a tab"),
        ("name: demo", "name:\xa0demo", "Line 1 has a no-break space"),
        ("max_workers: 8", "docker: {image: x}", "line 4: docker is not supported"),
        ("max_workers: 8", "setup_commands: [make]", "line 4: setup_commands is only for the ssh provider"),
        (
            "max_workers: 8",
            "head_start_ray_commands: [ray start --num-cpus=3]",
            "line 4: head_start_ray_commands[0] is not",
        ),
        ("max_workers: 8", "metadata: !!python/object/apply:os.getpid []", "line 4: metadata has the tag"),
        ("max_workers: 8", "metadata: &loop [*loop]", "is too large or too deep"),
        (TEXT, "- a\n- b", "line 1: the file must be a mapping, not a list"),
        (TEXT, "# nothing", "the file is empty"),
    ],
)
def test_a_wrong_file_gets_the_key_and_the_line(old, new, expected):
    assert old in TEXT
    with pytest.raises(config.ClusterFileError) as caught:
        config.parse(TEXT.replace(old, new))
    assert expected in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_means_the_same(tmp_path, encoding):
    (tmp_path / "c.yaml").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert config.load(str(tmp_path / "c.yaml")) == config.load(str(SAMPLE))


def test_anchors_are_merged_and_numbers_and_text_are_taken_as_written():
    text = (
        TEXT.replace("  gpu:", "  gpu: &gpu")
        .replace("8000000000", "8e9")
        .replace("zone: east", "cuda: 12.10, spot: no")
    )
    cluster = config.parse(text + "  big:\n    <<: *gpu\n    idle_timeout_s: '5'\n")
    assert cluster.workers["cpu"].resources["memory"] == 8e9
    assert cluster.workers["gpu"].labels == {"cuda": "12.10", "spot": "no"}
    assert cluster.workers["big"] == msgspec.structs.replace(
        cluster.workers["gpu"], name="big", idle_timeout=5
    )


def test_rays_file_for_a_list_of_machines_uses_ssh():
    cluster = config.parse("""
        cluster_name: lab
        provider: {type: local, head_ip: alpha, worker_ips: [beta, gamma]}
        auth: {ssh_user: ubuntu}
        file_mounts: {}
        cluster_synced_files: []
        file_mounts_sync_continuously: false
        setup_commands: [source env/bin/activate]
        worker_setup_commands: [nvidia-smi]
        head_start_ray_commands:
          - ray stop
          - ulimit -c unlimited && ray start --head --port=6379 --autoscaling-config=~/bootstrap.yaml
        worker_start_ray_commands: [ray stop, "ray start --address=$RAY_HEAD_IP:6379"]
    """)
    worker = cluster.workers["worker"]
    assert (cluster.provider.type, worker.min_workers, worker.ips) == ("ssh", 2, ["beta", "gamma"])
    assert worker.setup_commands == ["source env/bin/activate", "nvidia-smi"]


def test_up_reports_a_wrong_file_in_one_line(tmp_path):
    (tmp_path / "c.yaml").write_text(TEXT.replace("min_workers", "min_wokers"))
    done = run_cli("up", tmp_path / "c.yaml", check=False)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert "c.yaml, line 13: available_node_types.cpu.min_wokers is not a known key" in line
