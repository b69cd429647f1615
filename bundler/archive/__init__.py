"""The bundle: how it is built, its one writer and its one reader."""
