"""The `pyllama` command. Nothing loads the native library until a command needs it."""


def main() -> None:
    try:
        from pyllama.cli.program import run_program

        run_program()
    except KeyboardInterrupt:  # the import is inside the `try`, since Ctrl-C can come that early
        raise SystemExit(130) from None
