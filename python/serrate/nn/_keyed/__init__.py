"""Tables keyed by raw ids. Each is an index from id to row, in front of an ordinary table."""
