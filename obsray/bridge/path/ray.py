"""`obsray run` puts this folder first on the path, so that `import ray` gives obsray in every process."""

from obsray.bridge import alias

alias.install("ray", "obsray", "this program runs on obsray, which lacks it. See docs/ray-compatibility.md")
