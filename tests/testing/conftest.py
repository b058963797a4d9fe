from pyllama.testing.fixtures import other_thread, tiny_model, tiny_model_path  # noqa: F401
