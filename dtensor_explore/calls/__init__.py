"""One record of a call, and running that call safely."""
