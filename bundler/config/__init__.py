"""What the user has set: configuration files, cluster profiles, resources, and local folders."""
