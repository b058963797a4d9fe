from tests.core.conftest import each_kind, plain, unified

__all__ = ["each_kind", "plain", "unified"]
