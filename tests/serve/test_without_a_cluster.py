"""Local testing mode, the schema's models, and the encoding of return values."""

import asyncio
import dataclasses
import datetime
import decimal
import enum
import json
import pathlib
import threading
import uuid
from unittest import mock

import numpy as np
import pytest
from starlette.datastructures import QueryParams

import obsray
from obsray import serve
from obsray.serve import config_file, schema
from obsray.serve.exceptions import DeploymentUnavailableError, RequestCancelledError
from obsray.serve.replica.encoding import to_json
from tests.support.programs import require_module

require_module("fastapi")

from fastapi.encoders import jsonable_encoder  # noqa: E402
from pydantic import BaseModel, Field, ValidationError  # noqa: E402


@pytest.fixture
def locally():
    yield lambda app: serve.run(app, _local_testing_mode=True)
    serve.shutdown()
    assert not obsray.is_initialized()


@serve.deployment(user_config={"factor": 3})
class Model:
    def __init__(self, store):
        self.store = store

    def reconfigure(self, config):
        self.factor = config["factor"]

    def __call__(self, number):
        self.store.save(number)
        return self.factor * number

    @serve.batch(max_batch_size=2, batch_wait_timeout_s=60)
    async def batched(self, items):
        return [(serve.get_replica_context().deployment, len(items))] * len(items)

    def count(self, end):
        yield from range(end)
        raise KeyError(serve.get_multiplexed_model_id())

    async def hang(self, began, ended):
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()


def test_a_local_application_composes_and_shares_objects_with_its_test(locally):
    @serve.deployment
    class Front:
        def __init__(self, parts):
            self.model = parts["models"][0]

        async def __call__(self, number):
            return await self.model.remote(serve.get_deployment_handle("Model").remote(number))

    store = mock.Mock()
    handle = locally(Front.bind({"models": [Model.bind(store)]}))
    assert handle.remote(2).result() == serve.get_app_handle("default").remote(2).result() == 18
    store.save.assert_called_with(6)
    serve.delete("default")
    with pytest.raises(DeploymentUnavailableError):
        handle.remote(2).result()


def test_a_local_deployment_batches_streams_raises_and_is_cancelled(locally):
    handle, items = locally(Model.bind(mock.Mock())), []
    assert [each.result() for each in [handle.batched.remote(n) for n in range(2)]] == [("Model", 2)] * 2
    with pytest.raises(KeyError, match="de"):
        items.extend(handle.options(stream=True, multiplexed_model_id="de").count.remote(3))
    assert items == [0, 1, 2]
    with pytest.raises(TypeError, match="is a generator"):
        handle.count.remote(1).result()
    began, ended = threading.Event(), threading.Event()
    response = handle.hang.remote(began, ended)
    assert began.wait(60)
    response.cancel()
    with pytest.raises(RequestCancelledError):
        response.result()
    assert ended.wait(60)
    with pytest.raises(TypeError, match="store"):
        locally(Model.bind())


def test_what_a_schema_writes_is_a_config_that_changes_only_what_it_sets():
    entry = {
        "import_path": "a:b",
        "deployments": [{"name": "M", "num_replicas": 2}],
        "canary": {"share": 0.2},
    }
    model = schema.ServeDeploySchema.model_validate({"applications": [entry]})
    for unset in (True, False):
        (app,) = config_file.parse(model.model_dump(mode="json", exclude_unset=unset)).applications
        assert (app.overrides(), app.canary.share) == ({"M": {"num_replicas": 2}}, 0.2)


@pytest.mark.parametrize(("entry", "cause"), [
    ({"import_path": "shop"}, "import_path"),
    ({"route_prefix": "shop"}, "must start with '/'"),
    ({"canary": {"share": 1.5}}, "share"),
    ({"canary": {"secnds": 1}}, "Did you mean 'seconds'"),
    ({"deployments": [{"name": "M", "num_replica": 2}]}, "Did you mean 'num_replicas'"),
    ({"deployments": [{"name": "M"}, {"name": "M"}]}, "two deployments"),
])  # fmt: skip
def test_a_schema_names_what_is_wrong(entry, cause):
    with pytest.raises(ValidationError, match=cause):
        schema.ServeApplicationSchema(**{"import_path": "a:b", **entry})


class Order(BaseModel):
    placed: datetime.date = Field(alias="placedOn")


class Prediction:
    def __init__(self):
        self.label = "cat"


@pytest.mark.parametrize("value", [
    QueryParams("a=1"), Prediction(), Order(placedOn="2026-01-02"), pathlib.Path("/a"), {1}, (1, "a"), b"ab",
    datetime.datetime(2026, 1, 2, tzinfo=datetime.UTC), datetime.timedelta(seconds=90), decimal.Decimal("1.5"),
    uuid.UUID(int=1), enum.Enum("Colour", "RED").RED, {1: 2, None: 3, datetime.date(2026, 1, 2): 4},
    dataclasses.make_dataclass("Point", ["x"])(decimal.Decimal(2)), 10**30, "plain",
], ids=lambda value: type(value).__name__)  # fmt: skip
def test_a_return_value_is_encoded_as_fastapi_would(value):
    assert json.loads(to_json({"in": [value]})) == json.loads(json.dumps(jsonable_encoder({"in": [value]})))


def test_arrays_and_nan_are_encoded_and_what_has_no_json_is_named():
    assert to_json([np.arange(2), np.float32(0.5), float("nan")]) == b"[[0,1],0.5,null]"
    with pytest.raises(TypeError, match="object cannot be sent as JSON"):
        to_json(object())
