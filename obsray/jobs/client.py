"""The client of the Jobs API, with the methods of Ray's."""

import urllib.parse
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any, BinaryIO

import msgspec

from obsray.base import ids, resources
from obsray.jobs.endpoint import Endpoint, RequestRefused, default_headers
from obsray.jobs.model import JobDetails, JobRequest, JobStatus, Output
from obsray.runtime.environments import packaging, spec
from obsray.runtime.scheduling import terms


class JobSubmissionClient:
    """A refused request raises `RuntimeError`, and an unreachable cluster `ConnectionError`.

    `address` is the dashboard's URL, or the `host:port` that nodes join. For a cluster with a standby, give
    one for each head, separated by commas: requests then follow the active head. Without an address:
    `RAY_API_SERVER_ADDRESS`, else the cluster that this process is connected to, else `OBSRAY_ADDRESS`, else
    a URL in `RAY_ADDRESS`, else the newest on this machine. `headers` are by default `RAY_JOB_HEADERS`.
    """

    def __init__(
        self,
        address: str | None = None,
        create_cluster_if_needed: bool = False,
        cookies: Mapping[str, str] | None = None,
        metadata: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        verify: bool | str = True,
    ) -> None:
        if not isinstance(address, str | None):
            raise TypeError(f"address must be a string, not {type(address).__name__}")
        if create_cluster_if_needed:
            raise ValueError("create_cluster_if_needed is not supported: start the cluster with `obsray up`")
        extra = default_headers() if headers is None else dict(headers)
        if cookies:
            extra["Cookie"] = "; ".join(f"{name}={value}" for name, value in cookies.items())
        self._metadata = dict(metadata or {})
        self._endpoint = Endpoint(address, extra, verify)
        self.get_version()

    def get_address(self) -> str:
        return self._endpoint.url

    def get_version(self) -> str:
        try:
            answer = self._json("GET", "/api/version")
            version = str(answer["version"])
        except (msgspec.DecodeError, KeyError, TypeError):
            raise ConnectionError(f"What answers at {self.get_address()} is not obsray's Jobs API.") from None
        if answer.get("several_heads"):
            self._endpoint.follow_heads()
        return version

    def submit_job(
        self,
        *,
        entrypoint: str,
        job_id: str | None = None,
        runtime_env: Mapping[str, Any] | None = None,
        metadata: Mapping[str, str] | None = None,
        submission_id: str | None = None,
        entrypoint_num_cpus: float | None = None,
        entrypoint_num_gpus: float | None = None,
        entrypoint_memory: int | None = None,
        entrypoint_resources: dict[str, float] | None = None,
        entrypoint_label_selector: dict[str, str] | None = None,
        priority: int | None = None,
        max_resources: Mapping[str, float] | None = None,
    ) -> str:
        """Upload what `runtime_env` names, start the shell command `entrypoint`, and return the job's id.

        `priority` and `max_resources` are as in `JobConfig`, and hold for all the drivers that the command starts.
        """
        limits = resources.to_floats(terms.check_limits(max_resources))
        request = JobRequest(
            entrypoint,
            submission_id or job_id or f"submit_{ids.random_id()}",
            runtime_env=packaging.upload_with(
                spec.validate(runtime_env), self._has_package, self._put_package
            ),
            metadata={**self._metadata, **(metadata or {})},
            entrypoint_num_cpus=entrypoint_num_cpus,
            entrypoint_num_gpus=entrypoint_num_gpus,
            entrypoint_memory=entrypoint_memory,
            entrypoint_resources=entrypoint_resources,
            entrypoint_label_selector=entrypoint_label_selector,
            user=terms.own_user(),
            priority=None if priority is None else terms.check_priority(priority),
            max_resources=limits or None,
        )
        try:
            body = msgspec.json.encode(request)
            answer = self._endpoint.request("POST", "/api/jobs/", body, key=ids.random_id())
        except ConnectionError as error:
            doubt = f"If the request arrived, the job is {request.submission_id}."
            raise ConnectionError(f"{error} {doubt}") from None
        return str(msgspec.json.decode(answer)["submission_id"])

    def stop_job(self, job_id: str, *, cancelled_by: str | None = None) -> bool:
        """Ask for it to be stopped, without waiting. False if it had ended. `cancelled_by` is a user to record."""
        query = "" if cancelled_by is None else "?" + urllib.parse.urlencode({"cancelled_by": cancelled_by})
        return bool(self._json("POST", _path(job_id, f"/stop{query}"))["stopped"])

    def delete_job(self, job_id: str) -> bool:
        """Forget an ended job and its output. Its events stay."""
        return bool(self._json("DELETE", _path(job_id))["deleted"])

    def get_job_info(self, job_id: str) -> JobDetails:
        return msgspec.convert(self._json("GET", _path(job_id)), JobDetails)

    def get_job_status(self, job_id: str) -> JobStatus:
        return self.get_job_info(job_id).status

    def list_jobs(self) -> list[JobDetails]:
        return msgspec.convert(self._json("GET", "/api/jobs/"), list[JobDetails])

    def get_job_logs(self, job_id: str) -> str:
        return str(self._json("GET", _path(job_id, "/logs"))["logs"])

    def follow_job_logs(self, job_id: str) -> Iterator[str]:
        """The job's output from its start until it ends. A piece is empty when there was none for a while."""
        piece = Output("", 0, False)
        while not piece.ended:
            piece = msgspec.convert(self._json("GET", _path(job_id, f"/logs?offset={piece.offset}")), Output)
            yield piece.logs

    async def tail_job_logs(self, job_id: str) -> AsyncIterator[str]:
        import asyncio

        pieces = self.follow_job_logs(job_id)
        while (text := await asyncio.to_thread(next, pieces, None)) is not None:
            if text:
                yield text

    def _json(self, method: str, path: str) -> Any:
        return msgspec.json.decode(self._endpoint.request(method, path))

    def _has_package(self, name: str) -> bool:
        try:
            self._endpoint.request("GET", f"/api/packages/gcs/{name}")
        except RequestRefused as refusal:
            if refusal.status != 404:
                raise
            return False
        return True

    def _put_package(self, name: str, file: BinaryIO) -> None:
        self._endpoint.request("PUT", f"/api/packages/gcs/{name}", file)


def _path(job_id: str, rest: str = "") -> str:
    if not job_id:
        raise ValueError("a job's id cannot be empty")
    return f"/api/jobs/{urllib.parse.quote(job_id, safe='')}{rest}"
