"""Grafana dashboards as code, and the configuration of the stack that shows them."""

import warnings

# On import, Grafana's SDK recommends its second dashboard format, which older Grafanas cannot read.
warnings.filterwarnings("ignore", "Prefer using dashboardv2", DeprecationWarning)
