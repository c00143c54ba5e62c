"""`optimize` from first step to last: phases, the candidate, its checks, tuning and gates."""
