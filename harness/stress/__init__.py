"""A valid call of every op, private ones included, and ways to spoil and to judge it."""
