"""From a bundle and a request to a queued job: fit, plan, upload, stage, queue."""
