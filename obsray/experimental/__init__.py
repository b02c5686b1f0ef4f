"""Parts of the API that Ray calls experimental."""
