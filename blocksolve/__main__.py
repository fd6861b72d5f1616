"""`python -m blocksolve`."""

from blocksolve.cli.main import run

if __name__ == "__main__":
    run()
