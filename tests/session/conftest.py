from tests.model_fixtures import any_tiny, f16, tiny  # noqa: F401
