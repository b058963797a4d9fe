"""The `pyllama` command. Nothing loads the native library until a command needs it."""


def main() -> None:
    try:
        from pyllama.cli.program import run_program

        run_program()
    except KeyboardInterrupt:  # it can come as early as that import
        raise SystemExit(130) from None
