from tests.model_fixtures import f16, tiny  # noqa: F401
