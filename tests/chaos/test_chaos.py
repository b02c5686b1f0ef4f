import pytest

from tests.chaos.launch import launch


@pytest.mark.timeout(500)
@pytest.mark.parametrize("seed", [0, 1])
def test_answers_are_right_and_the_books_balance_under_faults(seed, tmp_path):
    result = launch(tmp_path, seed)
    assert result["complaints"] == [], result["faults"]
    assert len(result["faults"]) >= 4
