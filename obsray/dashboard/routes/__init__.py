"""One module for each REST API, found by discovery. It defines `routes(site)`.

It may also define `OWN_AUTH`, the path prefixes whose handlers check their own secret, not the token.
"""
