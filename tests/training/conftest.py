from tests.integrations.conftest import default_backend, fused_methods  # noqa: F401 (fixtures)
