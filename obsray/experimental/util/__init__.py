"""Types that the experimental API shares."""
