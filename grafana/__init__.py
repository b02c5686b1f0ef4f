"""Grafana dashboards as code, and the configuration of the stack that shows them."""
