from tests.whole_models import folder, small_random, whole  # noqa: F401
