"""The Jobs REST API, on a live cluster that can run work."""

from starlette.routing import BaseRoute

from obsray.explain.pages.site import Site


def routes(site: Site) -> list[BaseRoute]:
    if site.config is None or site.config.ingest_only:
        return []
    from obsray.jobs.api import JobsApi

    api = JobsApi(site.config, site.history)
    if site.config.head.epoch > 1:
        api.take_over()
    return api.routes()
