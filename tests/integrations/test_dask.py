"""The options and hooks of the scheduler for Dask."""

import dask
import dask.array as da
import pytest

import obsray
from obsray.util.dask import RayDaskCallback, disable_dask_on_ray, enable_dask_on_ray, ray_dask_get

pytestmark = pytest.mark.usefixtures("runtime")


@dask.delayed
def cpus():
    return obsray.get_runtime_context().get_assigned_resources()["CPU"]


def test_options_come_from_the_call_and_from_annotations():
    with dask.annotate(ray_remote_args={"num_cpus": 3}):
        annotated = cpus()
    options = {"scheduler": ray_dask_get, "ray_remote_args": {"num_cpus": 2}}
    assert dask.compute(annotated, cpus(), **options) == (3, 2)


def test_annotations_of_arrays_outlast_the_optimiser():
    def add_cpus(block):
        return block * 10 + int(obsray.get_runtime_context().get_assigned_resources()["CPU"])

    start = da.zeros(2, chunks=1, dtype=int)
    with dask.annotate(ray_remote_args={"num_cpus": 2}):
        middle = start.map_blocks(add_cpus, meta=start)
    end = middle.map_blocks(add_cpus, meta=start)
    with dask.annotate(resources={"GPU": 1}):
        mistaken = start + 1
    with enable_dask_on_ray():
        assert end.compute().tolist() == end.persist().compute().tolist() == [21, 21]
        assert dask.compute(end.sum(), end[0], cpus()) == (42, 21, 1)
        assert end.sum().compute(optimize_graph=False) == 42
        with pytest.raises(ValueError, match="give `resources` as"):
            mistaken.sum().compute()
        for convert in (dask.delayed(list), da.Array.to_delayed):
            with pytest.raises(ValueError, match="would drop"):
                convert(end)
        assert dask.delayed(list)(end.persist(ray_persist=True)).compute() == [21, 21]
        assert end.to_delayed(optimize_graph=False)[0].compute() == 21
        assert dask.compute(end.sum(), dask.delayed(list)(start)) == (42, [0, 0])


def test_references_go_in_and_can_stay_and_errors_come_out():
    enable_dask_on_ray()
    assert dask.delayed(abs)(dask.delayed(obsray.put(-4))).compute() == 4
    kept = da.ones(10, chunks=5).persist(ray_persist=True)
    assert all(isinstance(value, obsray.ObjectRef) for value in dict(kept.dask).values())
    assert kept.sum().compute() == 10
    with pytest.raises(ZeroDivisionError):
        dask.delayed(divmod)(1, 0).compute()
    disable_dask_on_ray()
    assert dask.config.get("scheduler", None) is None


def test_hooks(tmp_path):
    heard = []
    hooks = RayDaskCallback(
        ray_presubmit=lambda task, key, deps: 10 if key == "cached" else None,
        ray_postsubmit=lambda task, key, deps, ref: heard.append(key),
        ray_pretask=lambda key, inputs: sorted(inputs),
        ray_posttask=lambda key, result, before: (tmp_path / key).write_text(f"{before} {result}"),
        ray_finish=heard.append,
    )
    with hooks:
        ray_dask_get({"cached": (divmod, 1, 0), "sum": (sum, ["cached", 1]), "unused": (divmod, 1, 0)}, "sum")
    assert heard == ["sum", 11] and (tmp_path / "sum").read_text() == "['cached'] 11"
