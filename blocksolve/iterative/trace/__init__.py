"""How a method that is written in Python becomes passes for a back end."""
