"""One folder for each framework, which only that folder imports. `opening` finds the right one."""
