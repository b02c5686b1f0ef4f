"""Datasets to and from other libraries' data frames."""

from tests.support.programs import run_cli, write_script


def test_there_and_back(tmp_path):
    source = """
        import os

        os.environ["MODIN_ENGINE"] = "ray"
        import ray
        from ray.util.dask import ray_dask_get

        ray.init(num_cpus=1)
        rows = [{"id": number, "half": number / 2} for number in range(6)]
        dataset = ray.data.from_items(rows, override_num_blocks=2)

        frame = dataset.to_dask()
        assert frame["id"].sum().compute() == frame["id"].sum().compute(scheduler=ray_dask_get) == 15
        assert ray.data.from_dask(frame[frame["id"] > 1]).take_all() == rows[2:]

        frame = dataset.to_modin()
        assert list(frame.index) == list(frame["id"]) == list(range(6))
        assert ray.data.from_modin(frame[frame["id"] > 1]).take_all() == rows[2:]

        assert ray.data.from_daft(dataset.to_daft().where("id > 1")).take_all() == rows[2:]
    """
    run_cli("run", write_script(source, tmp_path), timeout=170)
