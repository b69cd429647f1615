"""From the distributions that a scan found to exact requirements for the target."""
