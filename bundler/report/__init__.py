"""Read-only views of a bundle. Nothing here imports or unpickles anything from one."""
