"""Serve a scikit-learn classifier of handwritten digits, with batching and autoscaling.

    obsray serve run serve_digits:app --app-dir examples
    curl localhost:8000/predict -H 'content-type: application/json' -d '{"pixels": [0, 0, 5, 13, ...]}'

Or run this file: it sends the held-out images at once, and prints the accuracy and the batch sizes.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import numpy as np
from fastapi import FastAPI
from pydantic import BaseModel, Field
from sklearn.datasets import load_digits
from sklearn.svm import SVC

from obsray import serve

TRAINING_IMAGES = 1500

api = FastAPI(title="Digits")


class Image(BaseModel):
    # Checked for each request, so that a bad one cannot fail the batch that it would have joined.
    pixels: list[Annotated[float, Field(ge=0, le=16)]] = Field(min_length=64, max_length=64)


@serve.deployment(
    max_ongoing_requests=64, autoscaling_config={"max_replicas": 4, "target_ongoing_requests": 32}
)
@serve.ingress(api)
class Digits:
    def __init__(self):
        images, digits = load_digits(return_X_y=True)
        self.model = SVC(gamma=0.001).fit(images[:TRAINING_IMAGES], digits[:TRAINING_IMAGES])

    @serve.batch(max_batch_size=32, batch_wait_timeout_s=0.02)
    async def classify(self, images: list[list[float]]) -> list[dict[str, int]]:
        digits = await asyncio.to_thread(self.model.predict, np.array(images))
        return [{"digit": int(digit), "batch_size": len(images)} for digit in digits]

    @api.post("/predict")
    async def predict(self, image: Image) -> dict[str, int]:
        return await self.classify(image.pixels)


app = Digits.bind()


def main():
    import httpx

    serve.start(http_options={"port": 0})
    serve.run(app)
    images, digits = (part[TRAINING_IMAGES:] for part in load_digits(return_X_y=True))
    url = next(iter(serve.proxy_urls().values()))
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as client, ThreadPoolExecutor(32) as pool:
        answers = list(
            pool.map(lambda image: client.post("/predict", json={"pixels": image.tolist()}).json(), images)
        )
    largest = max(answer["batch_size"] for answer in answers)
    right = sum(answer["digit"] == digit for answer, digit in zip(answers, digits, strict=True))
    print(f"{right} of {len(digits)} right; the largest batch had {largest} images")
    serve.shutdown()


if __name__ == "__main__":
    main()
