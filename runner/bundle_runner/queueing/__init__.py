"""How the jobs on a host with no scheduler take turns."""
