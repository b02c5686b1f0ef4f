"""Submitting jobs to a cluster from outside it."""

from obsray.jobs.client import JobSubmissionClient
from obsray.jobs.model import DriverInfo, JobDetails, JobErrorType, JobStatus, JobType

JobInfo = JobDetails

__all__ = [
    "DriverInfo",
    "JobDetails",
    "JobErrorType",
    "JobInfo",
    "JobStatus",
    "JobSubmissionClient",
    "JobType",
]
