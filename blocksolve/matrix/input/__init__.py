"""The checks on all that a caller passes, and its way to a back end."""
