"""Records a method that is written in Python as a trace, and runs traces on a back end."""
