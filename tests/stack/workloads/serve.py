import time

import httpx

from obsray import serve

REQUIRES = ("fastapi",)


@serve.deployment(ray_actor_options={"num_cpus": 0})
class Model:
    @serve.multiplexed(max_num_models_per_replica=1)
    async def load(self, model_id):
        return model_id

    @serve.batch
    async def predict(self, items):
        return items

    async def __call__(self, request):
        if request.url.path == "/fail":
            raise ValueError("a bad request")
        return await self.predict(await self.load(serve.get_multiplexed_model_id()))


def run():
    serve.start(http_options={"port": 0})
    serve.run(Model.bind(), name="models")
    with httpx.Client(
        base_url=next(iter(serve.proxy_urls().values())), trust_env=False, timeout=60
    ) as client:
        # A rate needs traffic that spans several scrapes.
        for number in range(15):
            client.get("/", headers={"serve_multiplexed_model_id": f"model-{number % 2}"}).raise_for_status()
            client.get("/fail")
            time.sleep(0.2)
    yield
    serve.shutdown()
