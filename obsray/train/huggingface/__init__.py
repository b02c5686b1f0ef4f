"""Train together with Hugging Face's libraries."""
