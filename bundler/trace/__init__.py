"""`bundle trace`: runs the user's code here, to see what it really uses."""
