"""What stands in for the token in a link that may end up in a log. It only reads, and it soon expires."""

import hmac

LIFETIME_SECONDS = 600


def _signed(token: str, expiry: str) -> str:
    return f"{expiry}-{hmac.new(token.encode(), f'ticket {expiry}'.encode(), 'sha256').hexdigest()[:32]}"


def issue(token: str, now: float) -> str:
    return _signed(token, str(int(now) + LIFETIME_SECONDS))


def is_valid(ticket: str, token: str, now: float) -> bool:
    expiry = ticket.partition("-")[0]
    return ticket.isascii() and hmac.compare_digest(ticket, _signed(token, expiry)) and now < int(expiry)
