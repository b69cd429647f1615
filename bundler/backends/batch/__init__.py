"""Schedulers behind a shell. Each renders commands and parses their replies, with no I/O."""
