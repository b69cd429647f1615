"""From a request to a queued job. `steps.launch` is the path that every front end takes."""
