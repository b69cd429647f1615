from bundler.backends.batch.host.scheduler import HostScheduler

__all__ = ["HostScheduler"]
