"""The released name of `base`, which other packages' back ends import."""

from bundler.backends.base import Backend, Credentials, Rental

__all__ = ["Backend", "Credentials", "Rental"]
