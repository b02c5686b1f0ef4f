"""`obsray usage`: who reserved how much CPU and GPU time, and how much CPU time they used."""
