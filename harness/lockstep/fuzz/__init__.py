"""`lockstep fuzz`: random programs, and the distinct failures that they show."""
