"""By default the examples are few and seeded. A thorough run draws many, anew each time."""

from hypothesis import HealthCheck, settings

from tests.environment import THOROUGH

# An example may wait for the compiler, and no test is timed.
_UNTIMED = settings(deadline=None, suppress_health_check=list(HealthCheck), print_blob=True)

settings.register_profile("quick", _UNTIMED, max_examples=50, derandomize=True, database=None)
settings.register_profile("thorough", _UNTIMED, max_examples=1000, derandomize=False)
settings.load_profile("thorough" if THOROUGH else "quick")
