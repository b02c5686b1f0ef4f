import pytest

from tests.chaos import launch


@pytest.fixture(scope="module")
def variables():
    with launch.servers() as make:
        yield make


@pytest.mark.timeout(500)
@pytest.mark.parametrize(("seed", "loss"), [(0, "pause_head"), (4, "kill_head")])
def test_answers_are_right_and_the_archive_is_whole_though_the_head_and_its_disk_are_lost(
    variables, seed, loss, tmp_path
):
    result = launch.launch(tmp_path, seed, with_heads=variables())
    assert result["complaints"] == [], result["faults"]
    assert loss in [name for _, name, _ in result["faults"]]
