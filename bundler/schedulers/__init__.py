"""Released module paths that other packages' back ends import. The code is in `backends`."""
